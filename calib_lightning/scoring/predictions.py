"""A file of predictions, read whole."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from calib_lightning.base.errors import UserError
from calib_lightning.inputs.class_names import read_classes
from calib_lightning.scoring.columns import ID, ScoreSettings, Values, find_values
from calib_lightning.scoring.files import read_table
from calib_lightning.scoring.labels import Labels, find_labels
from calib_lightning.scoring.table import as_name, listed
from calib_lightning.scoring.values import read_values


@dataclass(frozen=True)
class Predictions:
    log_probs: np.ndarray  # [N, K]. Where only the answer's is known, [N, 1], with the label 0 if it is right.
    labels: np.ndarray  # [N]
    strata: np.ndarray  # [N], the true class in either case
    classes: list[str]
    reading: str  # How the file was understood, for the user to check.
    impossible: str | None  # Names the rows that give their true class a probability of 0.


def read_predictions(file: Path, labels_file: Path | None, settings: ScoreSettings) -> Predictions:
    table = read_table(file, settings.is_header)
    truth = find_labels(table, read_table(labels_file, settings.is_header) if labels_file else None, settings)
    taken = {table.find(ID, settings.id, "score.id"), None if labels_file else truth.column}
    values = find_values(table, taken, truth.names, settings)
    if taken.intersection(values.columns) or len(set(values.columns)) < len(values.columns):
        raise UserError(f"score.columns takes a column twice, or that of the labels or ids: {listed(values.columns)}")
    log_probs, kind = read_values(table, values, None if settings.values == "auto" else settings.values)

    impossible = None
    if values.predicted:
        classes, labels = list(truth.names.categories), (~truth.agree_with(table, values.predicted)).astype(np.int64)
        meaning = f"of the answers in {values.predicted!r}"
    else:
        classes = _classes(values, truth, settings)
        labels = truth.numbered(classes)
        meaning = f"of the class {classes[1]!r}" if len(values.columns) == 1 else f"of {len(classes):,} classes"
        if len(zeros := np.flatnonzero(log_probs[np.arange(len(labels)), labels] == -np.inf)):
            impossible = f"{len(zeros):,} rows give their true class a probability of 0, such as {table.row(zeros[0])}"
    reading = f"{len(labels):,} rows. {listed(values.columns, 3)}: {kind} {meaning}. True labels: {truth.origin}."
    return Predictions(log_probs, labels, truth.names.codes.astype(np.int64), classes, reading, impossible)


def _classes(values: Values, truth: Labels, settings: ScoreSettings) -> list[str]:
    count = max(2, len(values.columns))
    if settings.classes is None:
        return truth.two_classes(settings.positive, values.classes[0]) if len(values.columns) == 1 else values.classes
    if len(classes := list(map(as_name, read_classes(settings.classes, "score.classes")))) != count:
        raise UserError(f"score.classes names {len(classes)} classes, and the file has {count}")
    return classes
