"""Compares a quantized file with its source model, and its runtime with the file."""
