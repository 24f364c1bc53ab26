"""Statistics of a training run, and the trackers that make an observation of them."""
