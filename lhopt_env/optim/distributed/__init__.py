"""Runs over several ranks."""
