"""Update rules, hyperparameters, accumulation, the invalid-gradient guard and `LHOpt`."""
