"""`woq quantize`, `export`, `import` and `eval`, from their settings to their results."""
