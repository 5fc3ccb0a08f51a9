"""Grids, the weights that lie on them, and their rounding and packing."""
