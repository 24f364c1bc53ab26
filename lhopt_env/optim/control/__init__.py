"""The clock, the base schedule and the hyperparameters that an agent moves."""
