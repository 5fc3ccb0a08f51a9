"""Reading, writing and verifying packed.safetensors."""
