"""One look for each method and one name for each metric, in every table and figure."""

import re
from collections.abc import Iterable
from typing import Any

from calib_lightning.store.records import Condition, PredictorInfo, method_of

# Okabe and Ito's and Tol's colours, made for the common kinds of colour blindness, and a marker for print.
_METHODS = {
    "sgd": ("#000000", "o"),
    "adam": ("#000000", "o"),
    "pretrained": ("#000000", "o"),
    "model": ("#000000", "o"),
    "best_member": ("#000000", "o"),
    "swa": ("#E69F00", "s"),
    "swag_diag": ("#009E73", "D"),
    "swag": ("#0072B2", "^"),
    "swagbm": ("#D55E00", "v"),
    "laplace": ("#56B4E9", "p"),
    "mc_dropout": ("#999933", "X"),
    "ensemble": ("#CC79A7", "h"),
    "evidential": ("#332288", "<"),
    "binary_evidential": ("#882255", ">"),
}
_CALIBRATORS = {
    "": ("As trained", "-"),
    "temperature": ("With temperature scaling", "--"),
    "vector": ("With vector scaling", "-."),
    "dirichlet": ("With Dirichlet calibration", ":"),
}
_VARIANT_MARKERS = "P*X<>ph"

TITLES = {
    "accuracy": "Accuracy",
    "nll": "NLL",
    "ece": "ECE",
    "mce": "MCE",
    "brier": "Brier",
    "aurc": "AURC",
    "augrc": "AUGRC",
    "selective_accuracy": "Selective accuracy",
    "coverage_at_risk": "Coverage",
    "confidence": "Confidence",
    "ece_equal_mass": "ECE, equal mass",
    "ece_classwise": "ECE, class-wise",
    "ece_smooth": "ECE, smooth",
    "corruption_error": "Corruption error",
    "success_rate": "Success rate",
    "median_distance": "Median L2 distance",
    "auroc": "AUROC",
    "aupr": "AUPR",
    "fpr95": "FPR95",
}

_ATTACKS = {
    "fgsm": "FGSM",
    "pgd": "PGD-{}",
    "pgd_l2": "L2 PGD-{}",
    "confidence": "Confidence PGD-{}",
    "cw": "C&W L2 ({} steps)",
    "autoattack": "AutoAttack",
    "worst_linf": "Worst case over the L∞ attacks",
    "worst_l2": "Worst case over the L2 attacks",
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


def _parts(predictor: str) -> tuple[str, tuple[int, ...], str]:
    """`swagbm_5_every_25+temperature` → the method, its variant's numbers and the calibrator, brackets aside."""
    base, _, calibrator = predictor.partition(" (")[0].partition("+")
    return method_of(base), tuple(map(int, re.findall(r"_(\d+)", base))), calibrator


def calibrator_of(predictor: str) -> str:
    return _parts(predictor)[2]


def by_calibrator(predictors: Iterable[str]) -> dict[str, list[str]]:
    """The predictors under the title of the panel that each belongs in."""
    groups: dict[str, list[str]] = {}
    for name in predictors:
        groups.setdefault(_CALIBRATORS[calibrator_of(name)][0], []).append(name)
    return groups


def place_of(predictor: str) -> tuple[int, tuple[int, ...], int]:
    method, variant, calibrator = _parts(predictor)
    return list(_METHODS).index(method), variant, list(_CALIBRATORS).index(calibrator)


def in_order(predictors: Iterable[PredictorInfo]) -> list[PredictorInfo]:
    return sorted(predictors, key=lambda predictor: place_of(predictor.name))


def colour(predictor: str) -> str:
    return _METHODS[_parts(predictor)[0]][0]


def look(predictor: str) -> dict[str, Any]:
    """Line properties. A calibrated variant is broken and hollow; SWAGBM's variants differ by marker."""
    method, variant, calibrator = _parts(predictor)
    shade, marker = _METHODS[method]
    return {
        "color": shade,
        "marker": _VARIANT_MARKERS[sum(variant) % len(_VARIANT_MARKERS)] if variant else marker,
        "linestyle": _CALIBRATORS[calibrator][1],
        "markerfacecolor": "white" if calibrator else shade,
    }


def is_predictor(name: str) -> bool:
    return _parts(name)[0] in _METHODS


def budget_label(budget: float, norm: str = "linf") -> str:
    """`8/255` where that is how it would be typed."""
    levels = round(budget * 255)
    in_levels = norm == "linf" and levels > 0 and abs(budget * 255 - levels) < 1e-6 and round(budget, 3) != budget
    return f"{levels}/255" if in_levels else f"{budget:g}"


def series_label(attack: str, steps: int, threat: str) -> str:
    threats = {"worst": "", "white_box": ", white-box"}
    return _ATTACKS[attack].format(steps) + threats.get(threat, f", {threat.replace('_', ' ')}")


def attack_label(condition: Condition) -> str:
    return f"{series_label(condition.attack, condition.steps, condition.threat)}, {budget_label(condition.epsilon)}"


def condition_label(condition: Condition, severity: bool = True) -> str:
    if condition.attack != "none":
        return attack_label(condition)
    if not condition.severity:
        return "Clean images"
    origin = condition.source if condition.constants == "none" else f"{condition.constants} constants"
    return f"{condition.shift}{f' {condition.severity}' * severity} ({origin})"
