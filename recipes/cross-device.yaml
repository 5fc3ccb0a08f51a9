# yaml-language-server: $schema=recipe.schema.json
# Checks that a SYCL device scores as well as the CPU, at every bit width. It needs `make sycl`.
model: distilbert/distilgpt2
matrix:
  device: [cpu, sycl]
  bits: [2, 3, 4, 8]
eval:
  tasks: [fidelity]
  limit: 2
  context: 128
  compute: fp32
gates:
  - {metric: fidelity.kl, where: {device: sycl}, no_worse_than: {device: cpu}, margin: 0.001}
  # Rounding to 2 bits ruins so small a model. It is here to test the kernels, and would fail without this gate.
  - {metric: fidelity.kl, max: 20}
