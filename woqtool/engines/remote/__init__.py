"""The engine that is an OpenAI-compatible server."""
