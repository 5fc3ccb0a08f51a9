"""The two file formats that woq writes and reads: its own checkpoint, and GGUF."""
