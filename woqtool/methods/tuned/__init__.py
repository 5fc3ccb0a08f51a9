"""`--method tuned`."""
