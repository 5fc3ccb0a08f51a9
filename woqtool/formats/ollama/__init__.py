"""A Modelfile that makes Ollama prompt, stop and sample as the source model does."""
