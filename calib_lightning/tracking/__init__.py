"""Weights & Biases, which gets a copy of what the run folder holds."""
