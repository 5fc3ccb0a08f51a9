"""What runs a model without torch: the Engine protocol, the tokenizer, sampling and the scheduler."""
