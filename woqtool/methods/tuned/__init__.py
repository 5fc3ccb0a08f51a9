"""`--method tuned`, which improves gptq's result by gradient descent."""
