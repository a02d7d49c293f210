"""Reading a file with several 0/1 labels for each row, as a two-class problem for each label."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from calib_lightning.base import UserError, quote_names
from calib_lightning.scoring.join import join_rows, read_both_tables
from calib_lightning.scoring.label_columns import pair_with_predictions, read_binary_labels, select_columns
from calib_lightning.scoring.predictions import (
    Predictions,
    describe_columns,
    describe_impossible_rows,
    find_groups,
    read_groups,
)
from calib_lightning.scoring.settings import ScoreSettings
from calib_lightning.scoring.values import read_label_log_probs
from calib_lightning.tables import Table, read_classes

_FOR_ONE_LABEL = ("predicted", "confidence", "positive", "label_offset")  # Of `score.*`.


@dataclass(frozen=True)
class SeveralLabels:
    """Each label's predictions, for the same N rows. A row that a label leaves out has −1 there."""

    by_name: dict[str, Predictions]  # The classes of each are "not <name>" and "<name>".
    groups: np.ndarray | None  # [N], each row's group's number.
    reading: str  # How the file was understood, for the user to check.

    @property
    def strata(self) -> np.ndarray:
        """A number for each row's rarest positive label, [N], by which the rows are split evenly. 0 is for none."""
        positives = [predictions.labels == 1 for predictions in self.by_name.values()]
        strata = np.zeros(len(positives[0]), np.int64)
        for rank, is_positive in enumerate(sorted(positives, key=np.count_nonzero, reverse=True), 1):
            strata[is_positive] = rank
        return strata


def read_several_labels(file: Path, labels_file: Path | None, settings: ScoreSettings) -> SeveralLabels:
    """Read the labels that `score.label` names, in `labels_file` or else in `file`, and their predictions in `file`."""
    for key in _FOR_ONE_LABEL:
        if getattr(settings, key) is not None:
            raise UserError(f"score.{key} is for one label, and score.label names several, each 0 or 1: leave it out")
    table, labels_table = read_both_tables(file, labels_file, settings)
    truth = table if labels_table is None else labels_table
    # In a file with no header, 'column_*' fits the images' names too.
    possible_labels = truth.columns if truth.has_header else list(filter(truth.is_numeric, truth.columns))
    label_columns = select_columns(truth, settings.several_labels, "score.label", possible_labels)
    labels = np.stack([read_binary_labels(truth, column, settings) for column in label_columns])  # [L, N]

    taken = label_columns if labels_table is None else []
    candidates = [column for column in table.columns if column not in taken and table.is_numeric(column)]
    if settings.columns:
        candidates = select_columns(table, settings.columns, "score.columns", candidates)
        if set(candidates) & set(taken):
            raise UserError(f"score.columns takes a column of the labels: {quote_names(candidates)}")
    names, columns, is_by_name = pair_with_predictions(truth, label_columns, table, candidates, bool(settings.columns))
    names = _final_names(names, settings)
    log_probs, kind = read_label_log_probs(table, columns, settings.values)

    labels_origin = describe_columns(label_columns)
    if labels_table is not None:
        rows, how_joined = join_rows(table, labels_table, (columns, label_columns), settings)
        labels = labels[:, rows]
        labels_table = labels_table.at(rows)
        labels_origin += f" of {labels_table.path.name}, {how_joined}"
    group_table, group_header = find_groups(table, labels_table, [*label_columns, *columns], settings)
    groups = read_groups(group_table, group_header)

    grouped = "" if groups is None else f" in {len(np.unique(groups)):,} groups by {group_header!r}"
    reading = (
        f"{len(table):,} rows{grouped}. {kind.capitalize()} of each label in {describe_columns(columns)}. "
        f"True labels, matched {'by name' if is_by_name else 'in order'}: {labels_origin}."
    )
    if skipped := np.count_nonzero(labels < 0):
        reading += f" Left out: {skipped:,} of their {labels.size:,} cells."
    by_name = {name: _one_label(name, table, log_probs[k], labels[k], groups) for k, name in enumerate(names)}
    return SeveralLabels(by_name, groups, reading)


def _final_names(names: list[str], settings: ScoreSettings) -> list[str]:
    """Return the labels' names: those of `score.classes`, or else the headers'. They must differ."""
    given = names if settings.classes is None else read_classes(settings.classes, "score.classes")
    if len(given) != len(names):
        raise UserError(f"score.classes has {len(given)} names, and score.label {len(names)} columns")
    if len(set(given)) < len(given):
        raise UserError(f"two of the labels {quote_names(given)} have one name: name them in order with score.classes")
    return given


def _one_label(
    name: str, table: Table, log_probs: np.ndarray, labels: np.ndarray, groups: np.ndarray | None
) -> Predictions:
    impossible = describe_impossible_rows(table, log_probs, labels)
    return Predictions(log_probs, labels, labels, [f"not {name}", name], "", impossible, groups=groups)
