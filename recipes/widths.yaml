# yaml-language-server: $schema=recipe.schema.json
# Measures what each bit width costs. The report plots size against quality, and the gates check that each width is no
# worse than the next narrower one.
model: HuggingFaceTB/SmolLM2-135M
matrix:
  bits: [2, 3, 4, 8]
  scheme: [sym, asym]
eval:
  tasks: [fidelity]
  limit: 4
gates:
  - {metric: fidelity.kl, where: {bits: 8}, max: 0.02}
  # Rounding to 2 bits ruins so small a model. It is here for comparison, and would fail without this gate.
  - {metric: fidelity.kl, where: {bits: 2}, max: 20}
  - {metric: fidelity.kl, where: {bits: 8}, no_worse_than: {bits: 4}}
  - {metric: fidelity.kl, where: {bits: 4}, no_worse_than: {bits: 3}}
  - {metric: fidelity.kl, where: {bits: 3}, no_worse_than: {bits: 2}}
