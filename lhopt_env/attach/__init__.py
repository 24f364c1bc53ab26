"""What a user's training loop touches: `LHOpt`, `Monitor` and `Guard`."""
