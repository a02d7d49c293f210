"""Where a predictor fails worst: which shift, attack, class and slice."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import bdtr

from calib_lightning.metrics.reliability import clopper_pearson
from calib_lightning.report.breakdown import Breakdown
from calib_lightning.report.labels import condition_label
from calib_lightning.report.results import clean_rows, condition_of

_LEVEL = 0.05
_WIDE = 0.1  # An interval of accuracy.


@dataclass(frozen=True)
class Spot:
    name: str
    n: int
    accuracy: float
    accuracy_low: float
    accuracy_high: float
    confidence: float
    is_clearly_worse: bool = False  # Than the clean images or, for a class or a slice, than the whole of its set.


def spot(name: str, row: pd.Series, usual: float = 0, rivals: int = 1) -> Spot:
    """The worst of many `rivals` would look bad by chance, so it must pass Bonferroni's test too."""
    count, right = int(row["n"]), round(row["n"] * row["accuracy"])
    low, high = row.get("accuracy_low", np.nan), row.get("accuracy_high", np.nan)
    if not low < high:
        low, high = clopper_pearson(np.array(right), count)
    is_worse = high < usual and bdtr(right, count, usual) * rivals < _LEVEL
    return Spot(name, count, float(row["accuracy"]), float(low), float(high), float(row["confidence"]), bool(is_worse))


def weak_spots(results: pd.DataFrame, breakdown: Breakdown, predictor: str) -> dict[str, Spot]:
    """By kind, for those kinds that were tested."""
    own = results[(results["predictor"] == predictor) & results["accuracy"].notna()]
    usual, found = clean_rows(own)["accuracy"].iloc[0], {}
    kinds = {
        "test set": own["source"] == "test_set",
        "shift": ~own["source"].isin(["none", "test_set"]),
        "attack": own["attack"] != "none",
    }
    for kind, rows in ((kind, own[chosen]) for kind, chosen in kinds.items() if chosen.any()):
        worst = rows.nsmallest(1, "accuracy")
        found[kind] = spot(_short_label(next(worst.itertuples())), worst.iloc[0], usual, len(rows))

    whole = own[(own["attack"] == "none") & (own["severity"] == 0)].set_index("shift")["accuracy"]
    for kind, table in (("class", breakdown.per_class), ("slice", breakdown.slices)):
        if table is not None and len(rows := table[table["predictor"] == predictor]):
            row = rows.loc[(rows["accuracy_high"] - rows["shift"].map(whole)).idxmin()]
            name = f"class {row['class']}" if kind == "class" else f"{row['column']} {row['value']}"
            found[kind] = spot(
                name + f" on {row['shift']}" * (row["shift"] != "clean"), row, whole[row["shift"]], len(rows)
            )
    return found


def _short_label(row: tuple) -> str:
    condition = condition_of(row)
    if condition.attack == "none":
        return condition.shift + f" at severity {condition.severity}" * bool(condition.severity)
    label = condition_label(condition).replace(", white-box", "").replace("Worst case over the", "the worst of the")
    return " at ".join(label.rsplit(", ", 1))


def sentences(spots: dict[str, Spot]) -> Iterator[str]:
    clear = sorted(
        ((kind, each) for kind, each in spots.items() if each.is_clearly_worse), key=lambda pair: pair[1].accuracy
    )
    places = [
        f"{'under' if kind in ('shift', 'attack') else 'on'} {each.name} ({each.accuracy:.0%})" for kind, each in clear
    ]
    if places:
        yield f"Its accuracy is lowest {_joined(places, 'and')}."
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
