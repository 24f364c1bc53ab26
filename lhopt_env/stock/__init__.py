"""The statistics and the guard, for an optimiser of `torch.optim` that the user keeps."""
