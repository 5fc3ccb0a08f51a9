"""The engines that run a model, and the scheduler and sampling that they share."""
