"""The choice of a grid for each layer, for `--target-bits`, `--target-size` and GGUF's mixes."""
