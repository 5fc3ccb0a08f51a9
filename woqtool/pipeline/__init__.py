"""`quantize`, `export` and `import`, from their settings to their files."""
