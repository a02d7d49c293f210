"""The 19 corruptions of Hendrycks and Dietterich 2019, as batched torch code."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)  # The names are in __init__.pyi.
