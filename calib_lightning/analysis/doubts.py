"""Reasons to doubt a predictor's figures, which its records show."""

from collections.abc import Iterable, Iterator

import pandas as pd

from calib_lightning.analysis.labels import in_order
from calib_lightning.analysis.results import attack_records, condition_of
from calib_lightning.analysis.worst_case import attack_warnings
from calib_lightning.base import as_typed, listed
from calib_lightning.runs import CLEAN, About, PredictorInfo, Record, Records
from calib_lightning.tables import better_order

_MOST_TO_TYPE = 100  # Classes.


def predictor_warnings(records: Records) -> Iterator[tuple[str, str]]:
    """Each with its predictor's name."""
    about = records.about()
    for each in in_order(records.predictors()):
        own = [*each.warnings, *attack_warnings(attack_records(records, each))]
        if about.classes_setting and not each.calibrator and (clean := records.find(each, CLEAN)):
            own += _class_order(clean, about)
        yield from ((each.name, warning) for warning in own)


def _class_order(clean: Record, about: About) -> list[str]:
    if (better := better_order(clean.log_probs.argmax(axis=1), clean.labels, len(about.classes))) is None:
        return []
    names = [about.classes[label] for label in better[0]]
    if about.classes_setting == "labels":
        remedy = "number the labels as the model numbers its outputs"
    elif len(names) > _MOST_TO_TYPE:
        remedy = (
            f"list the classes in the model's order in a file, and give it as {about.classes_setting} with another out="
        )
    else:
        remedy = f"set {as_typed(about.classes_setting, names)} and another out="
    return [
        f"the accuracy is {clean.correct.mean():.3f}, and would be {better[1]:.3f} with the classes in another order: "
        f"if that is the model's, {remedy}"
    ]


def shift_warnings(
    records: Records,
    results: pd.DataFrame,
    per_class: pd.DataFrame | None,
    observed: pd.DataFrame | None,
    shown: PredictorInfo,
) -> Iterator[str]:
    """For each further test set: doubts about its images, and where the predictor `shown` does clearly worse."""
    own = shown.base_name
    calibrated = {each.name: each.calibrator for each in records.predictors() if each.base_name == own != each.name}
    for shift, rows in results[results["source"] == "test_set"].groupby("shift", sort=False):
        found = list(records.attributes(condition_of(next(rows.itertuples()))).warnings)
        found += _harmful_calibrators(rows.set_index("predictor"), own, calibrated)
        if per_class is not None:
            found += _fallen_classes(per_class[per_class["predictor"] == shown.name], str(shift), shown.name)
        if observed is not None:
            broken = observed[(observed["shift"] == shift) & (observed["risk_low"] > observed["promised_risk"])]
            found += (
                f"{row.predictor} errs on {row.risk:.3f} of the answers that it accepts, against a promise of "
                f"{row.promised_risk:g}"
                for row in broken[broken["predictor"] == shown.name].itertuples()
            )
        yield from (f"{shift}: {sentence}" for sentence in found)


def _harmful_calibrators(rows: pd.DataFrame, own: str, calibrated: dict[str, str]) -> Iterator[str]:
    for name, kind in calibrated.items() if own in rows.index and "ece_high" in rows else ():
        if name in rows.index and (after := rows.at[name, "ece"]) > rows.at[own, "ece_high"]:
            yield f"the {kind} calibrator raises the ECE of {own} from {rows.at[own, 'ece']:.3f} to {after:.3f}"


def _fallen_classes(rows: pd.DataFrame, shift: str, own: str) -> Iterator[str]:
    """Those whose intervals do not meet."""
    clean, shifted = (rows[rows["shift"] == each].set_index("class") for each in ("clean", shift))
    both = clean.join(shifted.add_suffix("_there"), how="inner")
    fallen = both[both["accuracy_high_there"] < both["accuracy_low"]]
    if len(drops := (fallen["accuracy"] - fallen["accuracy_there"]).sort_values(ascending=False)):
        worst, others = fallen.loc[drops.index[0]], drops.index[1:]
        yield (
            f"the accuracy of {own} on {drops.index[0]!r} falls from {worst.accuracy:.2f} to {worst.accuracy_there:.2f}"
            + f", and it also falls on {listed(others, 4)}" * bool(len(others))
        )


def each_once(warnings: Iterable[tuple[str, str]], predictors: int) -> list[str]:
    """From pairs of a name and a warning: each warning once, after those of all the `predictors` that it concerns."""
    concerned: dict[str, dict[str, None]] = {}
    for name, warning in warnings:
        concerned.setdefault(warning, {})[name] = None
    everyone = max(predictors, 3)  # Fewer are quickly named.
    return [
        f"{'every predictor' if len(names) == everyone else ', '.join(names)}: {warning}"
        for warning, names in concerned.items()
    ]
