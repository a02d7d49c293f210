"""Adversarial attacks, through foolbox, on any module from pixels in [0, 1] to logits or log-probabilities."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)  # The names are in __init__.pyi.
