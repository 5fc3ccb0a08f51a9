"""Scoring models: lm-eval, fidelity to the float model, and their data."""
