# yaml-language-server: $schema=recipe.schema.json
# Checks that every ISA and compute type that this CPU runs scores as well as the scalar kernels in fp32.
model: distilbert/distilgpt2
allow_skip: true
matrix:
  isa: [scalar, avx2, avx_vnni, avx512, avx512_vnni, avx512_bf16, amx, neon, neon_i8mm]
  compute: [fp32, bf16, auto]
eval:
  tasks: [fidelity]
  limit: 4
  context: 128
gates:
  - {metric: fidelity.kl, no_worse_than: {isa: scalar, compute: fp32}, margin: 0.05}
