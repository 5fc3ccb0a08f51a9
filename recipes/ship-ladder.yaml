# yaml-language-server: $schema=recipe.schema.json
# Several GGUFs from one run, in a folder that is ready to upload. It needs the extra `llama-cpp`, and no data set.
# For your own model, change `model`, the sizes, the gates and `ship`. `method: gptq` is slower, and more accurate.
# To plot another's file beside yours, add `variants: [{name: theirs, checkpoint: "OWNER/REPO:TYPE", reference: true}]`.
model: HuggingFaceTB/SmolLM2-135M-Instruct
quantize: {method: quick}
matrix: {gguf_type: [IQ3_M, Q4_K_M, Q8_0]}
eval:
  tasks: [fidelity, chat_fidelity]
gates:
  - {metric: fidelity.kl, max: 0.1}
  - {metric: chat_fidelity.kl, max: 0.1}
  - {metric: chat_fidelity.kl, where: {gguf_type: Q8_0}, max: 0.005}
ship: {folder: smollm2-GGUF}
