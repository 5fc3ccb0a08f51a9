"""The stages of the audit that apply to a GGUF."""
