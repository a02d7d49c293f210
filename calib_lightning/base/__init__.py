"""What every layer is built on: errors, settings, digests and random numbers."""
