"""The table of results: a row for each predictor and condition."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd

from calib_lightning.metrics.outcomes import Outcomes
from calib_lightning.metrics.reliability import Reliability, reliability
from calib_lightning.report.custom_metrics import CustomValues
from calib_lightning.report.labels import TITLES
from calib_lightning.report.style import in_order
from calib_lightning.report.summaries import Summaries
from calib_lightning.report.worst_case import attack_columns, contested_budgets, worst_cases
from calib_lightning.runtime.console import progress
from calib_lightning.store.conditions import CLEAN, Condition
from calib_lightning.store.predictors import PredictorInfo
from calib_lightning.store.records import Record, Records

_LAST_COLUMNS = ["steps", "norm", "source", "constants", "frost", "precision", "inputs"]


def is_our_column(name: str) -> bool:
    """Whether results.csv has, or may have, a column of this name."""
    measures = TITLES.keys() - {"auroc", "aupr", "fpr95"}  # Those are columns of ood.csv.
    ours = {"predictor", "n", "clean_accuracy", "ece_chance", "adaptation", *vars(CLEAN), *_LAST_COLUMNS, *measures}
    return name.removesuffix("_low").removesuffix("_high") in ours or name.startswith("auroc_")


def load_reliability(
    records: Records, predictor: PredictorInfo, conditions: Iterable[Condition], equal_mass: bool
) -> Reliability:
    """Returns the diagram of these conditions' images together. Versions of one image count as one group."""
    parts = []
    for record in (records.load(predictor, condition) for condition in conditions):
        outcomes, groups = Outcomes.from_logits(record.log_probs, record.labels), records.groups(record)
        parts.append((outcomes.confidence, outcomes.correct, (record.ids if groups is None else groups)[outcomes.rows]))
    confidence, correct, units = map(np.concatenate, zip(*parts, strict=True))
    order, are_independent = np.argsort(confidence, kind="stable"), len(parts) == 1 and groups is None
    return reliability(confidence[order], correct[order], equal_mass, None if are_independent else units[order])


def attack_records(records: Records, predictor: PredictorInfo) -> list[Record]:
    """The stored ones by rising budget, then the worst cases over them."""
    stored = [records.load(predictor, each) for each in records.conditions(predictor) if each.attack != "none"]
    if not stored:
        return []
    contested = contested_budgets(each for other in records.predictors() for each in records.conditions(other))
    return [*stored, *worst_cases(stored, contested)]


def _every_record(records: Records, predictor: PredictorInfo) -> Iterator[Record]:
    yield from (records.load(predictor, each) for each in records.conditions(predictor) if each.attack == "none")
    yield from attack_records(records, predictor)


def labelled_records(records: Records, predictor: PredictorInfo) -> Iterator[Record]:
    return (record for record in _every_record(records, predictor) if not record.condition.is_outlier)


def condition_of(row: tuple) -> Condition:
    """Of a row of results, from `itertuples`."""
    return Condition(**{field: getattr(row, field) for field in vars(CLEAN)})


def score(records: Records, resamples: int) -> pd.DataFrame:
    rows, summaries, predictors = [], Summaries(records, resamples), in_order(records.predictors())
    custom = CustomValues(records)
    total = sum(len(records.conditions(each)) for each in predictors)
    with progress(None, "Scoring", total=total, unit="record") as bar:
        for predictor in predictors:
            for record, metrics in summaries.of(_every_record(records, predictor)):
                rows.append(_row(predictor.name, record, metrics | custom.of(record)))
                bar.update(bar.n < total)  # The worst cases over attacks are not counted.
    summaries.save()
    table = pd.DataFrame(rows)
    # After them, so that the columns of format 1 keep their places.
    last = [
        *_LAST_COLUMNS,
        *table.filter(regex="^balanced_accuracy(_low|_high)?$"),
        *table.filter(["ece_chance", "adaptation"]),
    ]
    return table[[*table.columns.drop(last), *last]]


def _row(predictor: str, record: Record, metrics: dict[str, float]) -> dict[str, Any]:
    row = {
        "predictor": predictor,
        **asdict(record.condition),
        "n": len(record.ids),
        "inputs": record.inputs,
        **{"norm": "none", "frost": "none", "precision": "none"} | record.notes,
    }
    if record.condition.is_outlier:  # No answer is right, so confidence is all there is to measure.
        return row | {"confidence": np.exp(record.log_probs.max(axis=1), dtype=np.float64).mean()}
    row |= metrics
    return row if record.condition.attack == "none" else row | attack_columns(record)


def clean_rows(results: pd.DataFrame) -> pd.DataFrame:
    return results[(results["shift"] == "clean") & (results["attack"] == "none")].set_index("predictor")
