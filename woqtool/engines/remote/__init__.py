"""The engine that scores a model through an OpenAI-compatible server."""
