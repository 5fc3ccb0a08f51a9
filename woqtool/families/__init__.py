"""One row for each model family, and what the rows mean for the native engine and for GGUF."""
