"""Reasons to doubt a predictor's figures, which its records show."""

from collections.abc import Iterable, Iterator

import pandas as pd

from calib_lightning.analysis.labels import sort_predictors
from calib_lightning.analysis.results import attack_records, condition_of_row
from calib_lightning.analysis.worst_case import attack_warnings
from calib_lightning.base import format_override, quote_names
from calib_lightning.runs import CLEAN, PredictorInfo, Record, Records, ReportSubject
from calib_lightning.tables import find_better_class_order

_MOST_CLASSES_TO_TYPE = 100


def predictor_warnings(records: Records) -> Iterator[tuple[str, str]]:
    """Yield each warning about a predictor, as a pair of the predictor's name and the warning."""
    about = records.about()
    for predictor in sort_predictors(records.predictors()):
        warnings = [*predictor.warnings, *attack_warnings(attack_records(records, predictor))]
        if about.classes_setting and not predictor.calibrator and (clean := records.find(predictor, CLEAN)):
            warnings += _class_order_warnings(clean, about)
        yield from ((predictor.name, warning) for warning in warnings)


def shift_warnings(
    records: Records,
    results: pd.DataFrame,
    per_class: pd.DataFrame | None,
    observed: pd.DataFrame | None,
    shown: PredictorInfo,
) -> Iterator[str]:
    """Yield doubts about each further test set's images, and where the predictor `shown` does clearly worse on it."""
    base_name = shown.base_name
    calibrators = {
        predictor.name: predictor.calibrator
        for predictor in records.predictors()
        if predictor.base_name == base_name and predictor.name != base_name
    }
    for shift, rows in results[results["source"] == "test_set"].groupby("shift", sort=False):
        condition = condition_of_row(next(rows.itertuples()))
        warnings = list(records.attributes(condition).warnings)
        warnings += _harmful_calibrators(rows.set_index("predictor"), base_name, calibrators)
        if per_class is not None:
            warnings += _fallen_classes(per_class[per_class["predictor"] == shown.name], str(shift), shown.name)
        if observed is not None:
            broken = observed[(observed["shift"] == shift) & (observed["risk_low"] > observed["promised_risk"])]
            warnings += (
                f"{row.predictor} errs on {row.risk:.3f} of the answers that it accepts, against a promise of "
                f"{row.promised_risk:g}"
                for row in broken[broken["predictor"] == shown.name].itertuples()
            )
        yield from (f"{shift}: {warning}" for warning in warnings)


def merge_warnings(warnings: Iterable[tuple[str, str]], predictors: int) -> list[str]:
    """Return each distinct warning once, after the names of the predictors that it concerns.

    `warnings` are pairs of a predictor's name and a warning. `predictors` is how many there are in all.
    """
    names_by_warning: dict[str, dict[str, None]] = {}
    for name, warning in warnings:
        names_by_warning.setdefault(warning, {})[name] = None
    everyone = max(predictors, 3)  # Fewer are quickly named.
    return [
        f"{'every predictor' if len(names) == everyone else ', '.join(names)}: {warning}"
        for warning, names in names_by_warning.items()
    ]


def _class_order_warnings(clean: Record, about: ReportSubject) -> list[str]:
    """Return a warning if the model would be far more accurate with its classes in another order."""
    better = find_better_class_order(clean.log_probs.argmax(axis=1), clean.labels, len(about.classes))
    if better is None:
        return []
    order, accuracy = better
    names = [about.classes[label] for label in order]
    if about.classes_setting == "labels":
        remedy = "number the labels as the model numbers its outputs"
    elif len(names) > _MOST_CLASSES_TO_TYPE:
        remedy = (
            f"list the classes in the model's order in a file, and give it as {about.classes_setting} with another out="
        )
    else:
        remedy = f"set {format_override(about.classes_setting, names)} and another out="
    return [
        f"the accuracy is {clean.correct.mean():.3f}, and would be {accuracy:.3f} with the classes in another order: "
        f"if that is the model's, {remedy}"
    ]


def _harmful_calibrators(rows: pd.DataFrame, base_name: str, calibrators: dict[str, str]) -> Iterator[str]:
    """Yield a warning for each calibrator that raises the ECE beyond the uncalibrated predictor's interval.

    `rows` are one test set's results, indexed by predictor. `calibrators` gives each calibrated predictor's kind.
    """
    if base_name not in rows.index or "ece_high" not in rows:
        return
    for name, kind in calibrators.items():
        if name in rows.index and rows.at[name, "ece"] > rows.at[base_name, "ece_high"]:
            before, after = rows.at[base_name, "ece"], rows.at[name, "ece"]
            yield f"the {kind} calibrator raises the ECE of {base_name} from {before:.3f} to {after:.3f}"


def _fallen_classes(per_class: pd.DataFrame, shift: str, predictor: str) -> Iterator[str]:
    """Yield one warning about the classes whose interval of accuracy under the shift lies below their clean one."""
    clean = per_class[per_class["shift"] == "clean"].set_index("class")
    shifted = per_class[per_class["shift"] == shift].set_index("class")
    both = clean.join(shifted.add_suffix("_there"), how="inner")
    fallen = both[both["accuracy_high_there"] < both["accuracy_low"]]
    drops = (fallen["accuracy"] - fallen["accuracy_there"]).sort_values(ascending=False)
    if drops.empty:
        return
    worst_class, other_classes = drops.index[0], drops.index[1:]
    worst = fallen.loc[worst_class]
    warning = (
        f"the accuracy of {predictor} on {worst_class!r} falls from {worst.accuracy:.2f} to {worst.accuracy_there:.2f}"
    )
    if len(other_classes):
        warning += f", and it also falls on {quote_names(other_classes, 4)}"
    yield warning
