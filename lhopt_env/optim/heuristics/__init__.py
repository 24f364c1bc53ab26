"""Hand-set priors, each behind the interface in `base`. `choice` picks those that the settings ask for."""
