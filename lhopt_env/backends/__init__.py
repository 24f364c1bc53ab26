"""The ways to get a population's gradients."""
