"""One wording and one order for each predictor, metric, attack and condition, in every table and figure."""

import math
from collections.abc import Iterable
from typing import Any, get_args

from calib_lightning.base import CalibratorName
from calib_lightning.runs import ADAPT, Condition, PredictorInfo

METRIC_TITLES = {
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced accuracy",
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
    "median_distance": "Median distance",
    "auroc": "AUROC",
    "aupr": "AUPR",
    "fpr95": "FPR95",
    "average_precision": "Average precision",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "precision_positive": "Precision",
}

_METHOD_ORDER = (
    *("sgd", "adam", "pretrained", "model", "best_member"),
    *("swa", "swag_diag", "swag", "swagbm", "laplace", "mc_dropout"),
    *("ensemble", "evidential", "binary_evidential", "distill"),
)
_CALIBRATOR_ORDER = ("", *get_args(CalibratorName), ADAPT)

NORM_TITLES = {"linf": "L∞", "l2": "L2", "l1": "L1", "l0": "L0"}

# The braces take the number of steps.
_ATTACK_TITLES = {
    "fgsm": "FGSM",
    "pgd": "PGD-{}",
    "pgd_l2": "L2 PGD-{}",
    "apgd": "Auto-PGD ({} steps)",
    "confidence": "Confidence PGD-{}",
    "cw": "C&W L2 ({} steps)",
    "autoattack": "AutoAttack",
    **{f"worst_{norm}": f"Worst case over the {title} attacks" for norm, title in NORM_TITLES.items()},
}


def percent(share: float, digits: int = 4) -> str:
    """Return a share in per cent, with no trailing zeros. One that is near 1 gets the digits that tell it from 1."""
    if 0 < 1 - share < 0.01:
        digits = max(digits, 1 - math.floor(math.log10(1 - share)))
    return f"{100 * share:.{digits}g}%"


def budget_label(budget: float, norm: str = "linf") -> str:
    """Return an attack's budget as it would be typed, such as `8/255` or `0.3`."""
    levels = round(budget * 255, 2)
    in_levels = norm == "linf" and levels > 0 and abs(budget * 255 - levels) < 1e-6 and round(budget, 3) != budget
    return f"{levels:g}/255" if in_levels else f"{budget:g}"


def attack_series_label(attack: str, steps: int, threat: str) -> str:
    """Return the title of an attack at any budget, such as "PGD-10, white-box"."""
    threats = {"worst": "", "white_box": ", white-box"}
    name = _ATTACK_TITLES[attack].format(steps) if attack in _ATTACK_TITLES else attack
    return name + threats.get(threat, f", {threat.replace('_', ' ')}")


def attack_label(condition: Condition) -> str:
    """Return the title of an attack with its budget, such as "PGD-10, white-box, 8/255"."""
    return (
        f"{attack_series_label(condition.attack, condition.steps, condition.threat)}, {budget_label(condition.epsilon)}"
    )


def condition_label(condition: Condition, severity: bool = True) -> str:
    """Return the title of any condition, such as "fog 3 (published)". `severity` says whether to show the number."""
    if condition.attack != "none":
        return attack_label(condition)
    name = f"{condition.shift} {condition.severity}" if severity and condition.severity else condition.shift
    if condition.is_custom:
        return name
    if not condition.severity:
        return "Clean images"
    origin = condition.source if condition.constants == "none" else f"{condition.constants} constants"
    return f"{name} ({origin})"


def condition_in_a_sentence(condition: Condition) -> str:
    """Return a condition's name as it reads in a sentence, such as "fog at severity 3" or "PGD-10 at 8/255"."""
    if condition.attack == "none":
        return f"{condition.shift} at severity {condition.severity}" if condition.severity else condition.shift
    label = condition_label(condition).replace(", white-box", "").replace("Worst case over the", "the worst of the")
    return " at ".join(label.rsplit(", ", 1))


def predictor_sort_key(predictor: PredictorInfo) -> tuple[Any, ...]:
    """Return a sort key that puts plain training first, then users' methods, then the other built-in ones.

    A calibrated variant follows its predictor.
    """
    is_built_in = predictor.method in _METHOD_ORDER
    method_rank = _METHOD_ORDER.index(predictor.method) if is_built_in else _METHOD_ORDER.index("swa") - 0.5
    calibrator_rank = len(_CALIBRATOR_ORDER)
    if predictor.calibrator in _CALIBRATOR_ORDER:
        calibrator_rank = _CALIBRATOR_ORDER.index(predictor.calibrator)
    return (
        method_rank,
        predictor.method,
        predictor.variant,
        predictor.base_name if predictor.is_named and is_built_in else "",
        predictor.tta,
        calibrator_rank,
    )


def sort_predictors(predictors: Iterable[PredictorInfo]) -> list[PredictorInfo]:
    """Return the predictors in the order of every table and figure."""
    return sorted(predictors, key=predictor_sort_key)
