"""Accuracy and calibration metrics, in float64.

`accuracy`, `aurc`, `brier`, `ece` and `nll` take probabilities and labels. Inside the modules, a metric is a function
of `counts` [B, N], which says how often each of N rows occurs in each of B bootstrap resamples. The estimate itself is
the case of a single row of ones, so an interval and its estimate come from the same code.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)  # The names are in __init__.pyi.
