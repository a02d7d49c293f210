"""One wording and one order for each predictor, metric, attack and condition, in every table and figure."""

from collections.abc import Iterable
from typing import Any

from calib_lightning.runs import ADAPT, Condition, PredictorInfo

TITLES = {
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
}

_METHOD_ORDER = (
    *("sgd", "adam", "pretrained", "model", "best_member"),
    *("swa", "swag_diag", "swag", "swagbm", "laplace", "mc_dropout"),
    *("ensemble", "evidential", "binary_evidential", "distill"),
)
_CALIBRATOR_ORDER = ("", "temperature", "vector", "dirichlet", ADAPT)
NORMS = {"linf": "L∞", "l2": "L2", "l1": "L1", "l0": "L0"}

_ATTACKS = {
    "fgsm": "FGSM",
    "pgd": "PGD-{}",
    "pgd_l2": "L2 PGD-{}",
    "confidence": "Confidence PGD-{}",
    "cw": "C&W L2 ({} steps)",
    "autoattack": "AutoAttack",
    **{f"worst_{norm}": f"Worst case over the {title} attacks" for norm, title in NORMS.items()},
}


def budget_label(budget: float, norm: str = "linf") -> str:
    """`8/255` where that is how it would be typed."""
    levels = round(budget * 255, 2)
    in_levels = norm == "linf" and levels > 0 and abs(budget * 255 - levels) < 1e-6 and round(budget, 3) != budget
    return f"{levels:g}/255" if in_levels else f"{budget:g}"


def series_label(attack: str, steps: int, threat: str) -> str:
    threats = {"worst": "", "white_box": ", white-box"}
    name = _ATTACKS[attack].format(steps) if attack in _ATTACKS else attack
    return name + threats.get(threat, f", {threat.replace('_', ' ')}")


def attack_label(condition: Condition) -> str:
    return f"{series_label(condition.attack, condition.steps, condition.threat)}, {budget_label(condition.epsilon)}"


def condition_label(condition: Condition, severity: bool = True) -> str:
    if condition.attack != "none":
        return attack_label(condition)
    if condition.is_custom:
        return condition.shift + f" {condition.severity}" * bool(severity and condition.severity)
    if not condition.severity:
        return "Clean images"
    origin = condition.source if condition.constants == "none" else f"{condition.constants} constants"
    return f"{condition.shift}{f' {condition.severity}' * severity} ({origin})"


def place_of(predictor: PredictorInfo) -> tuple[Any, ...]:
    """Sorts plain training first, then users' methods, then ours. A calibrated variant follows its predictor."""
    methods, calibrators = _METHOD_ORDER, _CALIBRATOR_ORDER
    return (
        methods.index(predictor.method) if predictor.method in methods else methods.index("swa") - 0.5,
        predictor.method,
        predictor.variant,
        predictor.base_name if predictor.is_named and predictor.method in methods else "",
        predictor.tta,
        calibrators.index(predictor.calibrator) if predictor.calibrator in calibrators else len(calibrators),
    )


def in_order(predictors: Iterable[PredictorInfo]) -> list[PredictorInfo]:
    return sorted(predictors, key=place_of)
