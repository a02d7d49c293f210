"""Results by class and by slice, and the confusion matrix, for the clean images and each further test set."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from calib_lightning.analysis.cuts import FittedDecision
from calib_lightning.analysis.labels import sort_predictors
from calib_lightning.analysis.results import Summaries, screening_columns
from calib_lightning.base import progress
from calib_lightning.metrics import Outcomes, rate_interval, summarise_part
from calib_lightning.runs import CLEAN, Decision, Record, Records

_Row = dict[str, Any]


@dataclass(frozen=True)
class Breakdown:
    """The tables per_class.csv, slices.csv and confusion.csv. One is None where there is nothing for it."""

    per_class: pd.DataFrame | None
    slices: pd.DataFrame | None
    confusion: pd.DataFrame | None

    @classmethod
    def of(cls, records: Records, resamples: int, decisions: Mapping[str, FittedDecision]) -> Self:
        classes = records.about().label_names
        summaries = Summaries(records, resamples, "parts")
        per_class: list[_Row] = []
        per_slice: list[_Row] = []
        confusion: list[_Row] = []
        for predictor in progress(sort_predictors(records.predictors()), "Scoring classes", unit="predictor"):
            decision = decisions[predictor.name].certified if decisions else None
            for condition in records.conditions(predictor):
                is_shown = condition == CLEAN or (condition.is_custom and not condition.severity)
                if not is_shown:
                    continue
                record = records.load(predictor, condition)
                if not record.has_every_class:
                    continue
                parts = _Parts(record, records.groups(record), summaries, decision)
                slices = records.attributes(record.condition).slices_of(record.ids)
                first_columns = {"predictor": predictor.name, "shift": record.condition.shift}
                per_class += (first_columns | row for row in parts.by_class(classes))
                per_slice += (first_columns | row for row in parts.by_slice(slices))
                confusion += (first_columns | row for row in parts.confusion(classes))
        summaries.save()
        return cls(*(pd.DataFrame(rows) if rows else None for rows in (per_class, per_slice, confusion)))


class _Parts:
    """One record's images, divided by class or by slice."""

    def __init__(
        self, record: Record, groups: np.ndarray | None, summaries: Summaries, decision: Decision | None
    ) -> None:
        self._record = record
        self._groups = groups
        self._summaries = summaries
        self._decision = decision
        self._answers = decision.answers(record.log_probs) if decision else record.log_probs.argmax(axis=1)

    def by_class(self, classes: list[str]) -> Iterator[_Row]:
        """Yield a row of metrics for each class that has images.

        A class's accuracy is its recall by the most probable class. Under a decision, `recall` is that of its answers.
        """
        rows_by_answer = dict(_rows_by_value(self._answers))
        for label, rows in _rows_by_value(self._record.labels):
            precision = dict.fromkeys(("precision", "precision_low", "precision_high"), np.nan)
            if (answered_rows := rows_by_answer.get(label)) is not None:
                right = self._record.labels[answered_rows] == label
                low, high = rate_interval(right, self._groups_of(answered_rows))
                precision = {"precision": right.mean(), "precision_low": float(low), "precision_high": float(high)}
            row = {"class": classes[label]} | self._summary(rows) | precision
            if self._decision and self._decision.is_set:
                is_found = self._answers[rows] == label
                low, high = rate_interval(is_found, self._groups_of(rows))
                row |= {"recall": is_found.mean(), "recall_low": float(low), "recall_high": float(high)}
            yield row

    def by_slice(self, slices: dict[str, np.ndarray]) -> Iterator[_Row]:
        """Yield a row of metrics for each value of each column. `slices` holds each column's values [N]."""
        for column, values in slices.items():
            for value, rows in _rows_by_value(values):
                row = {"column": column, "value": value} | self._summary(rows)
                if self._decision and self._decision.positive:
                    part = self._record.select(rows)
                    row |= screening_columns(self._decision, part, self._summaries.resamples, self._groups_of(rows))
                yield row

    def confusion(self, classes: list[str]) -> Iterator[_Row]:
        """Yield each cell of the confusion matrix that is not empty, with its share of the true class."""
        for label, rows in _rows_by_value(self._record.labels):
            answers, counts = np.unique(self._answers[rows], return_counts=True)
            bounds = rate_interval(self._answers[rows, None] == answers, self._groups_of(rows))
            for answer, count, low, high in zip(answers, counts, *bounds, strict=True):
                share = {"share": count / len(rows), "share_low": low, "share_high": high}
                yield {"class": classes[label], "predicted": classes[answer], "n": count} | share

    def _summary(self, rows: np.ndarray) -> _Row:
        log_probs = self._record.log_probs[rows]
        labels = self._record.labels[rows]
        groups = self._groups_of(rows)

        def summarise() -> dict[str, float]:
            return summarise_part(Outcomes.from_logits(log_probs, labels), self._summaries.resamples, groups)

        return {"n": len(rows)} | self._summaries.cached(summarise, log_probs, labels, groups)

    def _groups_of(self, rows: np.ndarray) -> np.ndarray | None:
        return None if self._groups is None else self._groups[rows]


def _rows_by_value(values: np.ndarray) -> Iterator[tuple[Any, np.ndarray]]:
    """Yield each distinct value in rising order, with the rows that have it."""
    order = np.argsort(values, kind="stable")
    distinct, starts = np.unique(values[order], return_index=True)
    return zip(distinct, np.split(order, starts[1:]), strict=True)
