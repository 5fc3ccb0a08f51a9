"""Reads, writes and verifies GGUF files."""
