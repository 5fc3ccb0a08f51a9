"""From a float model to a checkpoint: settings, plan and run."""
