"""Measure and fix the calibration of image classifiers."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from calib_lightning.api.audit import audit
    from calib_lightning.api.calibrate import calibrate
    from calib_lightning.api.evaluate import evaluate
    from calib_lightning.bundles.load import load
    from calib_lightning.predictors.predictor import Predictor
    from calib_lightning.training.classifier import Classifier

__all__ = ["Classifier", "Predictor", "audit", "calibrate", "evaluate", "load"]
_MODULES = {
    "Classifier": "training.classifier",
    "Predictor": "predictors.predictor",
    "audit": "api.audit",
    "calibrate": "api.calibrate",
    "evaluate": "api.evaluate",
    "load": "bundles.load",
}


def __getattr__(name: str) -> Any:
    """Imports on first use, since torch takes seconds and `--help` does not need it."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
