"""Reading predictions that were made elsewhere: table → columns → log-probabilities and labels.

There is one rule: use what the headers and the settings prove, and otherwise ask for the setting that would.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)  # The names are in __init__.pyi.
