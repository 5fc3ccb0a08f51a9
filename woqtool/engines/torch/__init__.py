"""The engine that runs any model through transformers."""
