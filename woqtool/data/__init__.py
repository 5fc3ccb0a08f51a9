"""Reads users' data files, for evaluation and for calibration."""
