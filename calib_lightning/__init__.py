"""Measure and fix the calibration of image classifiers."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from calib_lightning.bundles.load import load
    from calib_lightning.tasks.audit import audit

__all__ = ["audit", "load"]
_HOMES = {"audit": "tasks.audit", "load": "bundles.load"}


def __getattr__(name: str) -> Any:
    """Imports on first use, since torch takes seconds and `--help` does not need it."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
