"""Measure and fix the calibration of image classifiers."""

import lazy_loader

# Each name is imported on first use, since torch takes seconds and `--help` does not need it.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
