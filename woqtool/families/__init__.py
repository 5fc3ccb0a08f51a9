"""The table of model families, and the code that reads a model's config through its family's row."""
