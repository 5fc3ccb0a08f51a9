# yaml-language-server: $schema=recipe.schema.json
# The quickest gate: int4 against the float model, on the text that ships with woq. It needs no data set.
# For your own model, change `model`, drop the first two gates, and run once with --update-lock.
# The method gptq loses less than quick, and takes several times as long.
version: 2
model: openai-community/gpt2
quantize:
  method: quick
matrix:
  scheme: [sym, asym]
eval:
  tasks: [fidelity]
  limit: 6
gates:
  - {metric: fidelity.kl, max: 0.07}
  - {metric: fidelity.top1, min: 0.77}
  - {metric: fidelity.kl, where: {scheme: asym}, no_worse_than: {scheme: sym}, margin: 0.15}
