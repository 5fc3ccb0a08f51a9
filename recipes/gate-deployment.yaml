# yaml-language-server: $schema=recipe.schema.json
# Gates llama-server and Ollama on one GGUF. Run it with --allow-code, and again whenever either is upgraded.
# Give each `launch` the options that you deploy with, and drop the server that you don't use. To gate a server that is
# already running, replace its `launch` with `checkpoint: URL`. The variant `file` needs the extra `llama-cpp`.
model: HuggingFaceTB/SmolLM2-135M-Instruct
variants:
  - {name: file, gguf_type: Q8_0}
  - name: llama-server
    serves: file
    launch: llama-server -m {file} --port {port} -c 4096 -ctk q8_0 -ctv q8_0
  - name: ollama
    serves: file
    launch: >-
      OLLAMA_HOST=127.0.0.1:{port} OLLAMA_MODELS={folder} sh -c
      'ollama serve & until ollama list; do kill -0 $! || exit 1; sleep 1; done;
      ollama create model -f {modelfile} && wait'
eval:
  tasks: [chat_fidelity, long_fidelity, chat_health]
  context: {long_fidelity: 2048}
gates:
  - {metric: chat_fidelity.kl, max: 0.01}
  - {metric: long_fidelity.kl, max: 0.01}
  - {metric: long_fidelity.recall, min: 0.7}
  - {metric: chat_health.loop_rate, max: 0.3}
  - {metric: chat_health.unfinished_rate, max: 0.4}
