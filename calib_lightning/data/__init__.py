"""Labelled images: finding and reading them, splitting them, and serving them in batches."""
