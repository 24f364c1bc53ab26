"""Benchmarks of the policies, and of speed."""
