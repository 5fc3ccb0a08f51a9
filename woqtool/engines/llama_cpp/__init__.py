"""The engine that is llama.cpp itself, in a process of its own."""
