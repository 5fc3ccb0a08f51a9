# yaml-language-server: $schema=recipe.schema.json
# Asymmetric int4 has a zero point to choose, so it must not be worse than symmetric. On LAMBADA it can be, by chance,
# so the LAMBADA gate has a wide margin, and the fidelity gate a narrow one.
model: openai-community/gpt2
quantize: {bits: 4, group_size: 128, scale_dtype: fp32, head_bits: none}
matrix:
  scheme: [sym, asym]
eval:
  tasks: [lambada_openai, fidelity]
  limit: 1000
gates:
  - {metric: lambada_openai.acc, max_drop: 0.06}
  - {metric: lambada_openai.perplexity, max_ratio: 1.6}
  - {metric: lambada_openai.perplexity, where: {scheme: asym}, no_worse_than: {scheme: sym}, margin: 0.1}
  - {metric: fidelity.kl, where: {scheme: asym}, no_worse_than: {scheme: sym}}
