"""Where a checkpoint loses accuracy, and whose fault that is."""
