"""Schemes, quantized weights, rounding and packing."""
