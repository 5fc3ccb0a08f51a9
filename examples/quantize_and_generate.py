"""Quantizes a small model, compares it with the float model, and generates text with it."""

import woqtool

result = woqtool.quantize("HuggingFaceTB/SmolLM2-135M", "smollm2-int4.safetensors", bits=4, force=True)
print(f"{result.file_bytes / 1e6:.0f} MB, {result.bits_per_weight:.2f} bits per weight")

scores = woqtool.evaluate(result.path, "fidelity", limit=4).results["fidelity"]
print(f"KL from the float model: {scores['kl']:.3f}")

generator = woqtool.Generator(result.path)
generator.generate("The best way to learn a language is", max_new_tokens=30, on_text=lambda text: print(text, end=""))

model = woqtool.load(result.path)  # returns a transformers model, for any other use
logits = model(**model.tokenizer("The capital of France is", return_tensors="pt")).logits
print(f"\nThe capital of France is{model.tokenizer.decode(logits[0, -1].argmax())}")
