"""The values of `task=`, and where each runs: in this process, or in a worker for each device."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)  # The names are in __init__.pyi.
