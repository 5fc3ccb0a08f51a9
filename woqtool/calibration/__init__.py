"""What the methods share: the text, the model as blocks, matrix products, the sweep of gradients and saved work."""
