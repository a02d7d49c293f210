"""results.csv: a row for each predictor and condition, with the built-in metrics and the user's own."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from joblib import Parallel, cpu_count, delayed
from threadpoolctl import threadpool_limits

from calib_lightning.analysis.custom_metrics import CustomValues
from calib_lightning.analysis.cuts import FittedDecision
from calib_lightning.analysis.labels import METRIC_TITLES, sort_predictors
from calib_lightning.analysis.worst_case import attack_columns, contested_budgets, worst_cases
from calib_lightning.base import UserError, digest, distributed, progress
from calib_lightning.metrics import (
    SCREENING_METRICS,
    Outcomes,
    Reliability,
    bin_reliability,
    summarise_outcomes,
    summarise_screening,
)
from calib_lightning.runs import CLEAN, Condition, Decision, PredictorInfo, Record, Records

_SUMMARIES_FILE = "summaries"
_SUMMARY_VERSION = 3  # Raise it when a metric or an interval changes, so that stored ones are not reused.
_MOST_THREADS = 8  # Each holds a record and some 100 MB of resamples.
_LAST_COLUMNS = ["steps", "norm", "source", "constants", "frost", "precision", "inputs"]


def summary_threads() -> int:
    """Return how many records are summarised at once."""
    return min(_MOST_THREADS, distributed.threads_or(cpu_count()))


class Summaries:
    """A cache of the metrics and intervals of one `table`, which is stored beside the records.

    It is keyed by a record's own outputs, so a stored summary can never belong to other ones.
    """

    def __init__(self, records: Records, resamples: int, table: str = "results") -> None:
        self._records = records
        self.resamples = resamples
        self._prefix = f"{table} "  # Of its keys, since all tables share one file.
        self._stored: dict[str, dict[str, float]] = {}
        self._used: dict[str, dict[str, float]] = {}
        with suppress(UserError):  # A damaged file is written anew.
            self._stored = records.read(_SUMMARIES_FILE) or {}

    def cached(self, summarise: Callable[[], dict[str, float]], *inputs: object) -> dict[str, float]:
        """Return the summary that is stored for these `inputs`, or else `summarise()`."""
        key = self._prefix + digest(_SUMMARY_VERSION, self.resamples, *inputs)
        self._used[key] = self._stored.get(key) or summarise()
        return self._used[key]

    def of(
        self, records: Iterable[Record], decision: Decision | None = None
    ) -> Iterator[tuple[Record, dict[str, float]]]:
        """Yield each record with its metrics, in order. Outliers have no labels, and so no metrics."""
        with threadpool_limits(1):
            parallel = Parallel(summary_threads(), "threading", return_as="generator")
            yield from parallel(delayed(self._summarise)(record, decision) for record in records)

    def save(self) -> None:
        """Store the summaries that were asked for, and drop the table's others. Without intervals, store nothing."""
        of_other_tables = {
            key: summary for key, summary in self._stored.items() if " " in key and not key.startswith(self._prefix)
        }
        if self.resamples and (kept := of_other_tables | self._used) != self._stored:
            self._records.write(_SUMMARIES_FILE, kept)

    def _summarise(self, record: Record, decision: Decision | None) -> tuple[Record, dict[str, float]]:
        if record.condition.is_outlier:
            return record, {}
        groups = self._records.groups(record)
        inputs = record.log_probs, record.labels, groups
        summary = self.cached(
            lambda: summarise_outcomes(
                Outcomes.from_logits(record.log_probs, record.labels), self.resamples, groups=groups
            ),
            *inputs,
        )
        if decision and decision.positive:
            screening = partial(screening_columns, decision, record, self.resamples, groups)
            summary = summary | self.cached(screening, *inputs, decision.model_dump())
        return record, summary


def screening_columns(
    decision: Decision, record: Record, resamples: int, groups: np.ndarray | None
) -> dict[str, float]:
    """Return how well the decision finds its positive class among the record's images, with intervals."""
    is_flagged = decision.is_positive(decision.answers(record.log_probs))
    is_positive = decision.is_positive(record.labels)
    return summarise_screening(
        decision.log_odds(record.log_probs), is_positive, is_flagged, decision.prevalence, resamples, groups
    )


def is_built_in_column(name: str) -> bool:
    """Tell whether results.csv has, or may have, a built-in column of this name."""
    measures = METRIC_TITLES.keys() - {"aupr", "fpr95", *SCREENING_METRICS}  # A user's own may take these names.
    columns = {"predictor", "n", "clean_accuracy", "ece_chance", "adaptation", *vars(CLEAN), *_LAST_COLUMNS, *measures}
    return name.removesuffix("_low").removesuffix("_high") in columns or name.startswith("auroc_")


def load_reliability(
    records: Records, predictor: PredictorInfo, conditions: Iterable[Condition], equal_mass: bool
) -> Reliability:
    """Return the reliability diagram of these conditions' images together. Versions of one image count as one group."""
    parts = []
    for condition in conditions:
        record = records.load(predictor, condition)
        outcomes = Outcomes.from_logits(record.log_probs, record.labels)
        groups = records.groups(record)
        units = record.ids if groups is None else groups
        parts.append((outcomes.confidence, outcomes.correct, units[outcomes.rows]))
    confidence, correct, units = (np.concatenate(column) for column in zip(*parts, strict=True))
    order = np.argsort(confidence, kind="stable")
    are_independent = len(parts) == 1 and groups is None
    return bin_reliability(confidence[order], correct[order], equal_mass, None if are_independent else units[order])


def attack_records(records: Records, predictor: PredictorInfo) -> list[Record]:
    """Return the predictor's stored attack records by rising budget, then the worst cases over them."""
    stored = [
        records.load(predictor, condition) for condition in records.conditions(predictor) if condition.attack != "none"
    ]
    if not stored:
        return []
    contested = contested_budgets(
        condition for other in records.predictors() for condition in records.conditions(other)
    )
    return [*stored, *worst_cases(stored, contested)]


def labelled_records(records: Records, predictor: PredictorInfo) -> Iterator[Record]:
    """Yield the predictor's records but for the outliers', with the worst cases over attacks last."""
    return (record for record in _every_record(records, predictor) if not record.condition.is_outlier)


def condition_of_row(row: tuple) -> Condition:
    """Return the condition of a row of results.csv, as `itertuples` gives it."""
    return Condition(**{field: getattr(row, field) for field in vars(CLEAN)})


def results_table(records: Records, resamples: int, decisions: Mapping[str, FittedDecision]) -> pd.DataFrame:
    """Return results.csv, with a row for each predictor and condition. With no `resamples` it has no intervals."""
    summaries = Summaries(records, resamples)
    predictors = sort_predictors(records.predictors())
    custom = CustomValues(records)
    total = sum(len(records.conditions(predictor)) for predictor in predictors)
    rows = []
    with progress(None, "Scoring", total=total, unit="record") as bar:
        for predictor in predictors:
            decision = decisions[predictor.name].certified if decisions else None
            for record, metrics in summaries.of(_every_record(records, predictor), decision):
                rows.append(_row(predictor.name, record, metrics | custom.of(record)))
                bar.update(1 if bar.n < total else 0)  # The worst cases over attacks are not counted.
    summaries.save()
    table = pd.DataFrame(rows)
    # Newer columns come at the very end, so that those of format 1 keep their places.
    last_columns = [
        *_LAST_COLUMNS,
        *table.filter(regex="^balanced_accuracy(_low|_high)?$"),
        *table.filter(["ece_chance", "adaptation"]),
        *table.filter([f"{name}{end}" for name in SCREENING_METRICS for end in ("", "_low", "_high")]),
    ]
    return table[[*table.columns.drop(last_columns), *last_columns]]


def clean_rows(results: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of results.csv for the clean test images, indexed by predictor."""
    return results[(results["shift"] == "clean") & (results["attack"] == "none")].set_index("predictor")


def _every_record(records: Records, predictor: PredictorInfo) -> Iterator[Record]:
    """Yield a record for each of the predictor's rows of results.csv, with the attacks last."""
    for condition in records.conditions(predictor):
        if condition.attack == "none":
            yield records.load(predictor, condition)
    yield from attack_records(records, predictor)


def _row(predictor: str, record: Record, metrics: dict[str, float]) -> dict[str, Any]:
    """Return one record's row of results.csv."""
    row = {
        "predictor": predictor,
        **asdict(record.condition),
        "n": len(record.ids),
        "inputs": record.inputs,
        "norm": "none",
        "frost": "none",
        "precision": "none",
        **record.notes,
    }
    if record.condition.is_outlier:  # No answer is right, so confidence is all there is to measure.
        return row | {"confidence": np.exp(record.log_probs.max(axis=1), dtype=np.float64).mean()}
    row |= metrics
    return row if record.condition.attack == "none" else row | attack_columns(record)
