"""Architectures, and the preprocessing that turns each into a function of raw pixels."""
