"""Reads the float model that is to be quantized, as transformers would load it."""
