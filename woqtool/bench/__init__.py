"""Timing against the machine's limits and against peers."""
