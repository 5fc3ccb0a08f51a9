"""GGUF as an export format for checkpoints."""
