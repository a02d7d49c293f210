"""results.csv: a row for each predictor and condition, with our metrics and the user's own."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd
from joblib import Parallel, cpu_count, delayed
from threadpoolctl import threadpool_limits

from calib_lightning.analysis.labels import TITLES, in_order
from calib_lightning.analysis.worst_case import attack_columns, contested_budgets, worst_cases
from calib_lightning.base import UserError, digest, distributed, progress
from calib_lightning.contracts import Metric
from calib_lightning.metrics import Outcomes, Reliability, bootstrap, reliability, summarise
from calib_lightning.runs import CLEAN, Condition, PredictorInfo, Record, Records

_SUMMARIES_FILE = "summaries"
_VERSION = 3  # Raise it when a metric or an interval changes, so that stored ones are not reused.
_THREADS = 8  # Each holds a record and some 100 MB of resamples.

_CUSTOM_METRICS_FILE = "custom_metrics"

_LAST_COLUMNS = ["steps", "norm", "source", "constants", "frost", "precision", "inputs"]


def summary_threads() -> int:
    return min(_THREADS, distributed.threads_or(cpu_count()))


class Summaries:
    """Keyed by a record's own outputs, so a stored summary can never belong to other ones."""

    def __init__(self, records: Records, resamples: int) -> None:
        self._records, self._resamples = records, resamples
        self._stored: dict[str, dict[str, float]] = {}
        self._used: dict[str, dict[str, float]] = {}
        with suppress(UserError):  # A damaged file is written anew.
            self._stored = records.read(_SUMMARIES_FILE) or {}

    def of(self, records: Iterable[Record]) -> Iterator[tuple[Record, dict[str, float]]]:
        """In order. Outliers have no labels, and so no metrics."""
        with threadpool_limits(1):
            yield from Parallel(summary_threads(), "threading", return_as="generator")(map(delayed(self._one), records))

    def save(self) -> None:
        if self._resamples and self._used != self._stored:
            self._records.write(_SUMMARIES_FILE, self._used)

    def _one(self, record: Record) -> tuple[Record, dict[str, float]]:
        if record.condition.is_outlier:
            return record, {}
        groups = self._records.groups(record)
        key = digest(_VERSION, self._resamples, record.log_probs, record.labels, groups)
        found = self._stored.get(key) or summarise(
            Outcomes.from_logits(record.log_probs, record.labels), self._resamples, groups=groups
        )
        self._used[key] = found
        return record, found


def measure_custom(records: Records, every: Iterable[Record], metrics: Mapping[str, Metric], resamples: int) -> None:
    """Stores each metric of each record in `every`, with its bootstrap interval."""
    values = {_key(record): _with_intervals(record, records.groups(record), metrics, resamples) for record in every}
    records.write(_CUSTOM_METRICS_FILE, {"names": list(metrics), "values": values})


def custom_metrics(records: Records) -> list[str]:
    return (records.read(_CUSTOM_METRICS_FILE) or {}).get("names", [])


class CustomValues:
    """What `measure_custom` stored, by record."""

    def __init__(self, records: Records) -> None:
        self._values = (records.read(_CUSTOM_METRICS_FILE) or {}).get("values", {})

    def of(self, record: Record) -> dict[str, float]:
        return self._values.get(_key(record), {}) if self._values else {}


def _key(record: Record) -> str:
    return digest(record.log_probs, record.labels)


def _with_intervals(
    record: Record, groups: np.ndarray | None, metrics: Mapping[str, Metric], resamples: int
) -> dict[str, float]:
    probs, rows = np.exp(record.log_probs, dtype=np.float64), np.arange(len(record.labels))

    def measure(counts: np.ndarray) -> dict[str, np.ndarray]:
        samples = [rows.repeat(each) for each in counts.astype(int)]
        return {
            name: np.array([metric(probs[sample], record.labels[sample]) for sample in samples], np.float64)
            for name, metric in metrics.items()
        }

    return bootstrap(measure, [len(rows)], resamples, groups=groups)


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


def results_table(records: Records, resamples: int) -> pd.DataFrame:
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
