"""`--method gptq`."""
