# yaml-language-server: $schema=recipe.schema.json
# Compares a model's published GGUFs. Each is audited, and scored on llama.cpp itself; report.html plots size
# against KL. It needs the extra `llama-cpp`. A `checkpoint` may also be a file's path.
model: HuggingFaceTB/SmolLM2-135M-Instruct
variants:
  - {name: Q8_0, checkpoint: "bartowski/SmolLM2-135M-Instruct-GGUF:Q8_0"}
  - {name: Q5_K_M, checkpoint: "bartowski/SmolLM2-135M-Instruct-GGUF:Q5_K_M"}
  - {name: Q4_K_M, checkpoint: "bartowski/SmolLM2-135M-Instruct-GGUF:Q4_K_M"}
  - {name: IQ4_XS, checkpoint: "bartowski/SmolLM2-135M-Instruct-GGUF:IQ4_XS"}
  - {name: Q2_K, checkpoint: "bartowski/SmolLM2-135M-Instruct-GGUF:Q2_K"}
eval:
  tasks: [fidelity]
gates:
  - {metric: fidelity.kl, max: 0.35}
