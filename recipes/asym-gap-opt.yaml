# yaml-language-server: $schema=recipe.schema.json
# A kernel upgrade once took this model's asym perplexity from 29 to 166, and left sym untouched.
#
# NOT RUN by woq's authors. The thresholds come from published scores on all of LAMBADA: EleutherAI's for the float
# model, and Intel's QBits for the rest.
#
#                      perplexity  accuracy
#   float                   26.02    0.3790
#   asym                    29.08    0.3677
#   sym, restricted         41.00    0.3150
#   asym, with the bug     166.39    0.2206
model: facebook/opt-125m
quantize: {bits: 4, group_size: 128, scale_dtype: fp32, sym_range: restricted, head_bits: none}
matrix:
  scheme: [sym, asym]
eval:
  tasks: [lambada_openai]
gates:
  - {metric: lambada_openai.perplexity, where: {scheme: asym}, max_ratio: 1.25}
  - {metric: lambada_openai.acc, where: {scheme: asym}, max_drop: 0.03}
  - {metric: lambada_openai.perplexity, where: {scheme: sym}, max_ratio: 1.75}
  - {metric: lambada_openai.acc, where: {scheme: sym}, max_drop: 0.085}
  - {metric: lambada_openai.perplexity, where: {scheme: asym}, no_worse_than: {scheme: sym}}
