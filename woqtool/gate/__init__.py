"""The gate: recipes, their runner and its cache, locks and reports."""
