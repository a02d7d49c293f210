"""Results by class and by slice, and the confusion matrix, for the clean images and each further test set."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from calib_lightning.analysis.labels import in_order
from calib_lightning.base import progress
from calib_lightning.metrics import Outcomes, rate_interval, summarise_part
from calib_lightning.runs import CLEAN, Record, Records

_Row = dict[str, Any]


@dataclass(frozen=True)
class Breakdown:
    """per_class.csv, slices.csv and confusion.csv. A table is None where there is nothing for it."""

    per_class: pd.DataFrame | None
    slices: pd.DataFrame | None
    confusion: pd.DataFrame | None

    @classmethod
    def of(cls, records: Records, resamples: int) -> Self:
        classes, tables = records.about().label_names, ([], [], [])  # type: ignore[var-annotated]
        for predictor in progress(in_order(records.predictors()), "Scoring classes", unit="predictor"):
            shown = (c for c in records.conditions(predictor) if c == CLEAN or (c.is_custom and not c.severity))
            for record in (records.load(predictor, condition) for condition in shown):
                if record.has_every_class:
                    parts = _Parts(record, records.groups(record), resamples)
                    slices = records.attributes(record.condition).slices_of(record.ids)
                    found = parts.by_class(classes), parts.by_slice(slices), parts.confusion(classes)
                    for table, rows in zip(tables, found, strict=True):
                        table += ({"predictor": predictor.name, "shift": record.condition.shift} | row for row in rows)
        return cls(*(pd.DataFrame(rows) if rows else None for rows in tables))


class _Parts:
    def __init__(self, record: Record, groups: np.ndarray | None, resamples: int) -> None:
        self._record, self._groups, self._resamples = record, groups, resamples
        self._answers = record.log_probs.argmax(axis=1)

    def by_class(self, classes: list[str]) -> Iterator[_Row]:
        """A class's accuracy is its recall."""
        answered = dict(_places(self._answers))
        for label, rows in _places(self._record.labels):
            precision = dict.fromkeys(("precision", "precision_low", "precision_high"), np.nan)
            if (given := answered.get(label)) is not None:
                right = self._record.labels[given] == label
                values = right.mean(), *map(float, rate_interval(right, self._groups_of(given)))
                precision = dict(zip(precision, values, strict=True))
            yield {"class": classes[label]} | self._summary(rows) | precision

    def by_slice(self, slices: dict[str, np.ndarray]) -> Iterator[_Row]:
        for column, values in slices.items():
            yield from ({"column": column, "value": value} | self._summary(rows) for value, rows in _places(values))

    def confusion(self, classes: list[str]) -> Iterator[_Row]:
        """The cells that are not empty, each with its share of the true class."""
        for label, rows in _places(self._record.labels):
            answers, counts = np.unique(self._answers[rows], return_counts=True)
            bounds = rate_interval(self._answers[rows, None] == answers, self._groups_of(rows))
            for answer, count, low, high in zip(answers, counts, *bounds, strict=True):
                share = {"share": count / len(rows), "share_low": low, "share_high": high}
                yield {"class": classes[label], "predicted": classes[answer], "n": count} | share

    def _summary(self, rows: np.ndarray) -> _Row:
        outcomes = Outcomes.from_logits(self._record.log_probs[rows], self._record.labels[rows])
        return {"n": len(rows)} | summarise_part(outcomes, self._resamples, self._groups_of(rows))

    def _groups_of(self, rows: np.ndarray) -> np.ndarray | None:
        return None if self._groups is None else self._groups[rows]


def _places(values: np.ndarray) -> Iterator[tuple[Any, np.ndarray]]:
    """Each value in order, with the rows that have it."""
    order = np.argsort(values, kind="stable")
    distinct, starts = np.unique(values[order], return_index=True)
    return zip(distinct, np.split(order, starts[1:]), strict=True)
