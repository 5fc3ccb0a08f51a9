"""Other programs' formats. Each one's conventions live in its own file, and nowhere else."""
