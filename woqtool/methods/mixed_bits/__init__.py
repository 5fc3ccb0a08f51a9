"""`--target-bits`."""
