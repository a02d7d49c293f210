"""Where a predictor fails worst: which shift, attack, class and slice."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from calib_lightning.analysis.breakdown import Breakdown
from calib_lightning.analysis.labels import condition_label
from calib_lightning.analysis.results import condition_of, labelled_records
from calib_lightning.metrics import clopper_pearson, lower_rate_p_value
from calib_lightning.runs import CLEAN, Condition, PredictorInfo, Record, Records

_LEVEL = 0.05
_MUCH_STANDING = 0.5  # An accuracy under attack.
_PLACES = {"shift": "under {name} ({accuracy:.0%})", "attack": "under {name} (at most {accuracy:.0%})"}
_WIDE = 0.1  # An interval of accuracy.


@dataclass(frozen=True)
class Spot:
    name: str
    n: int
    accuracy: float
    accuracy_low: float
    accuracy_high: float
    confidence: float
    is_clearly_worse: bool = False  # Than the clean images or, for a class or a slice, than the rest of its set.


def spot(name: str, row: pd.Series, is_clearly_worse: bool = False) -> Spot:
    count, right = int(row["n"]), round(row["n"] * row["accuracy"])
    low, high = row.get("accuracy_low", np.nan), row.get("accuracy_high", np.nan)
    if not low < high:
        low, high = clopper_pearson(np.array(right), count)
    return Spot(
        name, count, float(row["accuracy"]), float(low), float(high), float(row["confidence"]), is_clearly_worse
    )


def find_weak_spots(
    records: Records, results: pd.DataFrame, breakdown: Breakdown, predictor: PredictorInfo
) -> dict[str, Spot]:
    """Returns the worst of each kind that was tested. The worst of many must pass Bonferroni's stricter test."""
    own = results[(results["predictor"] == predictor.name) & results["accuracy"].notna()]
    by_condition = {
        record.condition: (record.correct, records.groups(record)) for record in labelled_records(records, predictor)
    }
    kinds = {
        "test set": own["source"] == "test_set",
        "shift": ~own["source"].isin(["none", "test_set"]),
        "attack": own["attack"] != "none",
    }
    found = {}
    for kind, rows in ((kind, own[chosen]) for kind, chosen in kinds.items() if chosen.any()):
        worst = rows.nsmallest(1, "accuracy")
        condition = condition_of(next(worst.itertuples()))
        p_value = lower_rate_p_value(*by_condition[condition], *by_condition[CLEAN])
        found[kind] = spot(_short_label(condition), worst.iloc[0], p_value * len(rows) < _LEVEL)

    wholes = {each.shift: each for each in by_condition if each.attack == "none" and not each.severity}
    for kind, table in (("class", breakdown.per_class), ("slice", breakdown.slices)):
        if table is None or not len(rows := table[table["predictor"] == predictor.name]):
            continue
        p_values = []
        for shift, parts in rows.groupby("shift", sort=False):
            record = records.load(predictor, wholes[str(shift)])
            tests = _p_values_of_parts(record, records, parts)
            p_values.append(pd.Series(list(tests), parts.index))
        every = pd.concat(p_values)
        row = rows.loc[every.idxmin()]
        name = f"class {row['class']}" if kind == "class" else f"{row['column']} {row['value']}"
        where = "" if row["shift"] == "clean" else f" on {row['shift']}"
        found[kind] = spot(name + where, row, bool(every.min() * len(rows) < _LEVEL))
    return found


def _p_values_of_parts(record: Record, records: Records, parts: pd.DataFrame) -> Iterator[float]:
    """Tests each row of per_class.csv or slices.csv against the record's other images, and not against all of them."""
    correct, groups = record.correct, records.groups(record)
    labels = np.array(records.about().label_names, object)[record.labels]
    slices = records.attributes(record.condition).slices_of(record.ids)
    for _, part in parts.iterrows():
        inside = labels == part["class"] if "class" in part else slices[part["column"]] == part["value"]
        own_groups, other_groups = (None, None) if groups is None else (groups[inside], groups[~inside])
        yield lower_rate_p_value(correct[inside], own_groups, correct[~inside], other_groups)


def _short_label(condition: Condition) -> str:
    if condition.attack == "none":
        return condition.shift + f" at severity {condition.severity}" * bool(condition.severity)
    label = condition_label(condition).replace(", white-box", "").replace("Worst case over the", "the worst of the")
    return " at ".join(label.rsplit(", ", 1))


def weak_spot_sentences(spots: dict[str, Spot], has_met_autoattack: bool) -> Iterator[str]:
    clear = sorted(
        ((kind, each) for kind, each in spots.items() if each.is_clearly_worse), key=lambda pair: pair[1].accuracy
    )
    places = [_PLACES.get(kind, "on {name} ({accuracy:.0%})").format_map(vars(each)) for kind, each in clear]
    if places:
        yield f"Its accuracy is lowest {_joined(places, 'and')}."
    if "attack" in spots and spots["attack"].accuracy >= _MUCH_STANDING and not has_met_autoattack:
        yield "A stronger attack may leave less: try attack=autoattack before you call it robust."
    unclear = {
        kind: each.accuracy_high - each.accuracy_low > _WIDE
        for kind, each in spots.items()
        if not each.is_clearly_worse
    }
    if kinds := [kind for kind, is_wide in unclear.items() if is_wide]:
        yield f"There are too few images to tell whether any {_joined(kinds, 'or')} is worse than the rest."
    if kinds := [kind for kind, is_wide in unclear.items() if not is_wide]:
        yield f"No {_joined(kinds, 'or')} is clearly worse than the rest."


def _joined(words: list[str], last: str) -> str:
    return f" {last} ".join(filter(None, (", ".join(words[:-1]), words[-1])))
