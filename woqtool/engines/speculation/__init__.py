"""Guessing tokens ahead, which the scheduler checks in one step and so writes several for one read of the weights."""
