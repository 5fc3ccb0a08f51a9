"""The Hugging Face side: finding models, streaming their tensors, and running them through transformers."""
