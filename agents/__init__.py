"""Training policies, and hand-made agents."""
