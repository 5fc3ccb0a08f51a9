# yaml-language-server: $schema=recipe.schema.json
# From a Hub id and a size to a GGUF that has passed on llama.cpp itself. It needs the extra `llama-cpp`, and no data set.
# For your own model, change `model`, the size and the folder. A model without a chat template takes only `fidelity`.
model: HuggingFaceTB/SmolLM2-135M-Instruct
variants:
  - {name: gguf, gguf_type: auto, target_size: 100MB, method: gptq, ship: smollm2-gguf}
eval:
  tasks: [fidelity, chat_fidelity]
gates:
  - {metric: fidelity.kl, max: 0.05}
  - {metric: chat_fidelity.kl, max: 0.05}
