"""From settings, or from models and data in memory, to a run folder with its records, bundles and report."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)  # The names are in __init__.pyi.
