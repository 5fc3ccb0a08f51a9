"""What methods share: the text, the walk through the blocks, products, sensitivity and saved work."""
