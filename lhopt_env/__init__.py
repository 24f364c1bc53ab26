"""Steer PyTorch training with an agent."""
