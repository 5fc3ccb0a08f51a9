"""Reads, writes and verifies woq's own format, packed.safetensors."""
