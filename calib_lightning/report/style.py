"""One look for each method and one name for each metric, in every table and figure."""

from collections.abc import Iterable
from typing import Any

from calib_lightning.store.records import PredictorInfo

# Okabe and Ito's colours, which stay apart under the common kinds of colour blindness, and a marker for print.
_METHODS = {
    "sgd": ("#000000", "o"),
    "adam": ("#000000", "o"),
    "swa": ("#E69F00", "s"),
    "swag_diag": ("#009E73", "D"),
    "swag": ("#0072B2", "^"),
    "swagbm": ("#D55E00", "v"),
}
_VARIANT_MARKERS = "P*X<>ph"

METRICS = {
    "accuracy": "Accuracy",
    "nll": "NLL",
    "ece": "ECE",
    "mce": "MCE",
    "brier": "Brier",
    "aurc": "AURC",
    "confidence": "Confidence",
    "ece_equal_mass": "ECE, equal mass",
    "ece_classwise": "ECE, class-wise",
    "ece_smooth": "ECE, smooth",
    "corruption_error": "Corruption error",
    "auroc": "AUROC",
    "aupr": "AUPR",
    "fpr95": "FPR95",
}

RC: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
    "lines.markersize": 4.5,
    "lines.linewidth": 1.3,
    "figure.constrained_layout.use": True,
    "savefig.dpi": 130,
    "pdf.fonttype": 42,  # Publishers refuse the default, Type 3.
    "text.parse_math": False,  # A "$" in a user's name is a dollar sign.
}


def _parts(predictor: str) -> tuple[str, int, str]:
    """`swagbm_5+temperature` → the method, its variant's number and the calibrator."""
    base, _, calibrator = predictor.partition("+")
    method, _, variant = base.rpartition("_")
    return (method, int(variant), calibrator) if variant.isdigit() else (base, 0, calibrator)


def calibrator_of(predictor: str) -> str:
    return _parts(predictor)[2]


def by_calibrator(predictors: Iterable[str]) -> dict[str, list[str]]:
    """The predictors under the title of the panel that each belongs in."""
    groups: dict[str, list[str]] = {}
    for name in predictors:
        groups.setdefault(f"With {calibrator_of(name)} scaling" if calibrator_of(name) else "As trained", []).append(
            name
        )
    return groups


def in_order(predictors: Iterable[PredictorInfo]) -> list[PredictorInfo]:
    def place(predictor: PredictorInfo) -> tuple[int, int, str]:
        method, variant, calibrator = _parts(predictor.name)
        return list(_METHODS).index(method), variant, calibrator

    return sorted(predictors, key=place)


def colour(predictor: str) -> str:
    return _METHODS[_parts(predictor)[0]][0]


def look(predictor: str) -> dict[str, Any]:
    """Line properties. A calibrated variant is dashed and hollow; SWAGBM's batch sizes differ by marker."""
    method, variant, calibrator = _parts(predictor)
    shade, marker = _METHODS[method]
    return {
        "color": shade,
        "marker": _VARIANT_MARKERS[variant % len(_VARIANT_MARKERS)] if variant else marker,
        "linestyle": "--" if calibrator else "-",
        "markerfacecolor": "white" if calibrator else shade,
    }


def is_predictor(name: str) -> bool:
    return _parts(name)[0] in _METHODS
