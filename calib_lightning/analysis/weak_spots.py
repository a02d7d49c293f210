"""Where a predictor fails worst: which shift, attack, class and slice."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from calib_lightning.analysis.breakdown import Breakdown
from calib_lightning.analysis.labels import condition_in_a_sentence
from calib_lightning.analysis.results import condition_of_row, labelled_records
from calib_lightning.metrics import clopper_pearson, lower_rate_p_value
from calib_lightning.runs import CLEAN, PredictorInfo, Record, Records

_SIGNIFICANCE_LEVEL = 0.05
_SEEMINGLY_ROBUST = 0.5  # An accuracy under attack that is high enough to need confirming with AutoAttack.
_WIDE_INTERVAL = 0.1  # An interval of accuracy that is wider than this says too little.
_PLACE_TEMPLATES = {"shift": "under {name} ({accuracy:.0%})", "attack": "under {name} (at most {accuracy:.0%})"}


@dataclass(frozen=True)
class Spot:
    """A predictor's accuracy, with its 95% interval, and its mean confidence on one set of images."""

    name: str
    n: int
    accuracy: float
    accuracy_low: float
    accuracy_high: float
    confidence: float
    is_clearly_worse: bool = False  # Than the clean images or, for a class or a slice, than the rest of its set.


def spot_from_row(name: str, row: pd.Series, is_clearly_worse: bool = False) -> Spot:
    """Return the spot of a row of results. Where the row has no interval, compute the exact one."""
    count = int(row["n"])
    right = round(row["n"] * row["accuracy"])
    low, high = row.get("accuracy_low", np.nan), row.get("accuracy_high", np.nan)
    if not low < high:
        low, high = clopper_pearson(np.array(right), count)
    return Spot(
        name, count, float(row["accuracy"]), float(low), float(high), float(row["confidence"]), is_clearly_worse
    )


def find_weak_spots(
    records: Records, results: pd.DataFrame, breakdown: Breakdown, predictor: PredictorInfo
) -> dict[str, Spot]:
    """Return the worst test set, shift, attack, class and slice, by kind, for each kind that was tested.

    To be called clearly worse, the worst of m must pass Bonferroni's stricter test: m p < 0.05.
    """
    return _worst_conditions(records, results, predictor) | _worst_parts(records, breakdown, predictor)


def weak_spot_sentences(spots: dict[str, Spot], has_met_autoattack: bool) -> Iterator[str]:
    """Yield sentences on the spots that are clearly worse, and then on the kinds where none is."""
    clearly_worse = [kind for kind in spots if spots[kind].is_clearly_worse]
    clearly_worse.sort(key=lambda kind: spots[kind].accuracy)
    places = [
        _PLACE_TEMPLATES.get(kind, "on {name} ({accuracy:.0%})").format_map(vars(spots[kind])) for kind in clearly_worse
    ]
    if places:
        yield f"Its accuracy is lowest {_join_words(places, 'and')}."
    if "attack" in spots and spots["attack"].accuracy >= _SEEMINGLY_ROBUST and not has_met_autoattack:
        yield "A stronger attack may leave less: try attack=autoattack before you call it robust."
    unclear = {
        kind: worst.accuracy_high - worst.accuracy_low > _WIDE_INTERVAL
        for kind, worst in spots.items()
        if not worst.is_clearly_worse
    }
    if kinds := [kind for kind, is_wide in unclear.items() if is_wide]:
        yield f"There are too few images to tell whether any {_join_words(kinds, 'or')} is worse than the rest."
    if kinds := [kind for kind, is_wide in unclear.items() if not is_wide]:
        yield f"No {_join_words(kinds, 'or')} is clearly worse than the rest."


def _worst_conditions(records: Records, results: pd.DataFrame, predictor: PredictorInfo) -> dict[str, Spot]:
    """Return the test set, the shift and the attack with the lowest accuracy, each tested against the clean images."""
    scored = results[(results["predictor"] == predictor.name) & results["accuracy"].notna()]
    correct_and_groups = {
        record.condition: (record.correct, records.groups(record)) for record in labelled_records(records, predictor)
    }
    masks = {
        "test set": scored["source"] == "test_set",
        "shift": ~scored["source"].isin(["none", "test_set"]),
        "attack": scored["attack"] != "none",
    }
    spots = {}
    for kind, mask in masks.items():
        if not mask.any():
            continue
        rows = scored[mask]
        worst = rows.nsmallest(1, "accuracy")
        condition = condition_of_row(next(worst.itertuples()))
        p_value = lower_rate_p_value(*correct_and_groups[condition], *correct_and_groups[CLEAN])
        spots[kind] = spot_from_row(
            condition_in_a_sentence(condition), worst.iloc[0], p_value * len(rows) < _SIGNIFICANCE_LEVEL
        )
    return spots


def _worst_parts(records: Records, breakdown: Breakdown, predictor: PredictorInfo) -> dict[str, Spot]:
    """Return the class and the slice that fall most significantly below the rest of their set."""
    conditions_by_shift = {
        condition.shift: condition
        for condition in records.conditions(predictor)
        if condition.attack == "none" and not condition.severity and not condition.is_outlier
    }
    spots = {}
    for kind, table in (("class", breakdown.per_class), ("slice", breakdown.slices)):
        if table is None:
            continue
        rows = table[table["predictor"] == predictor.name]
        if rows.empty:
            continue
        p_values_by_set = []
        for shift, parts in rows.groupby("shift", sort=False):
            record = records.load(predictor, conditions_by_shift[str(shift)])
            p_values_by_set.append(pd.Series(list(_p_values_of_parts(record, records, parts)), parts.index))
        p_values = pd.concat(p_values_by_set)
        row = rows.loc[p_values.idxmin()]
        name = f"class {row['class']}" if kind == "class" else f"{row['column']} {row['value']}"
        where = "" if row["shift"] == "clean" else f" on {row['shift']}"
        spots[kind] = spot_from_row(name + where, row, bool(p_values.min() * len(rows) < _SIGNIFICANCE_LEVEL))
    return spots


def _p_values_of_parts(record: Record, records: Records, parts: pd.DataFrame) -> Iterator[float]:
    """Yield a p-value for each row of per_class.csv or slices.csv: is it worse than the record's other images?"""
    correct = record.correct
    groups = records.groups(record)
    labels = np.array(records.about().label_names, object)[record.labels]
    slices = records.attributes(record.condition).slices_of(record.ids)
    for _, part in parts.iterrows():
        inside = labels == part["class"] if "class" in part else slices[part["column"]] == part["value"]
        inside_groups, outside_groups = (None, None) if groups is None else (groups[inside], groups[~inside])
        yield lower_rate_p_value(correct[inside], inside_groups, correct[~inside], outside_groups)


def _join_words(words: list[str], conjunction: str) -> str:
    """Return the words as in "a, b and c"."""
    if len(words) == 1:
        return words[0]
    return f"{', '.join(words[:-1])} {conjunction} {words[-1]}"
