"""Exports a checkpoint as a GGUF with the same values."""
