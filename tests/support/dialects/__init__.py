"""Quantised checkpoints, written and decoded by the libraries that define their formats."""
