"""Where the built-in configs are."""

from pathlib import Path

_PACKAGE = Path(__file__).absolute().parents[1]
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf/config.yaml").exists() else _PACKAGE.parent / "conf"
"""A wheel has them inside the package, and the checkout beside it."""
