"""GGUF's grids. Nothing here imports the gguf package, which is slow to import."""
