# yaml-language-server: $schema=recipe.schema.json
# The quickest gate: int4 against the float model, on the text that ships with woq. It needs no data set.
# For your own model, change `model`, and set the first two gates to the loss that you accept: the report shows the
# scores, and says what the KL means. Then run with --update-lock, so that any later drift fails too.
# The method gptq loses less than quick, and takes several times as long.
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
