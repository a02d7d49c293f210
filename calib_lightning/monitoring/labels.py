"""The labels that a person has filled in, and the accuracy that they show."""

import unicodedata
from bisect import bisect_left
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd
import scipy

from calib_lightning.analysis import LabelledAccuracy
from calib_lightning.base import UserError, did_you_mean, digest, log, quote_names
from calib_lightning.tables import ReadOptions, as_label, is_missing, match_names, read_table

_COLUMNS = ("path", "label", "batch")
_TAIL = 0.025  # On each side of the interval.


@dataclass(frozen=True)
class FilledLabels:
    """The labels of one batch, and the first table that has some."""

    table: Path
    labels: dict[str, int] = field(default_factory=dict)  # By `path_key`. A class that the model lacks is −1.


def path_key(path: str) -> str:
    """Return a short digest by which an image's path is recognised, after a spreadsheet has saved it too."""
    return digest(unicodedata.normalize("NFC", " ".join(path.replace("\\", "/").split())))


def table_to_label(paths: list[str], batch_id: str) -> pd.DataFrame:
    """Return a table with no labels yet. It names its batch, since the next one may have files of the same names."""
    return pd.DataFrame(dict(zip(_COLUMNS, (paths, "", batch_id), strict=True)))


def read_filled_labels(tables: Iterable[Path], classes: list[str]) -> dict[str, FilledLabels]:
    """Return the labels in these tables, by their batch's id.

    What cannot be used is left out with a warning, since a slip in labelling must not stop the monitoring.
    """
    by_batch: dict[str, FilledLabels] = {}
    for table in tables:
        try:
            rows = _read_filled_rows(table, classes)
        except UserError as error:
            log.warning("The labels in %s are not counted: %s", table.name, error)
            continue
        for path, label, batch_id in rows:
            labels = by_batch.setdefault(batch_id, FilledLabels(table)).labels
            if labels.setdefault(path_key(path), label) != label:
                log.warning("%s gives %s a second label, and the first one counts: make them agree", table.name, path)
    return by_batch


def measure_accuracy(answers: Mapping[str, int], labels: Mapping[str, int], images: int) -> LabelledAccuracy | None:
    """Measure the accuracy on a batch of so many `images`, from `labels` for some of a random sample of them.

    `answers` are the predictor's for that sample, in its random order. Both are by `path_key`.
    """
    places = [place for place, key in enumerate(answers) if key in labels]
    if strangers := len(labels) - len(places):
        log.warning("%s labels are not counted, since their paths were not listed for their batch", f"{strangers:,}")
    if not places:
        return None
    right = sum(labels.get(key) == answer for key, answer in answers.items())
    low, high = accuracy_interval(right, len(places), images)
    return LabelledAccuracy(len(places), places[-1] + 1 - len(places), right / len(places), low, high)


def accuracy_interval(right: int, labelled: int, images: int) -> tuple[float, float]:
    """Return the exact 95% interval of the accuracy on all `images`, if so many of a random sample are `right`.

    It is Clopper and Pearson's construction with the hypergeometric distribution, so it closes as the sample grows to
    the whole batch. Groups and copies do not matter, since the only chance is in which images were drawn.
    """
    totals = range(right, images - (labelled - right) + 1)  # How many of all the images may be right.
    first = bisect_left(
        totals, True, key=lambda total: scipy.stats.hypergeom.sf(right - 1, images, total, labelled) > _TAIL
    )
    end = bisect_left(
        totals, True, key=lambda total: scipy.stats.hypergeom.cdf(right, images, total, labelled) <= _TAIL
    )
    return totals[first] / images, totals[end - 1] / images


def _read_filled_rows(path: Path, classes: list[str]) -> list[tuple[str, int, str]]:
    """Return the path, the class number and the batch of each row that has a label."""
    table = read_table(path, ReadOptions("data", _COLUMNS, as_text=True))
    paths, names, batch_ids = (
        table.cells[table.named(column, "keep the columns path, label and batch")].astype("string").fillna("")
        for column in _COLUMNS
    )
    spellings = [as_label(name) for name in names]
    numbers = match_names(spellings, classes)
    filled = [row for row, name in enumerate(spellings) if numbers[row] >= 0 or not is_missing(name)]
    if unknown := [spellings[row] for row in filled if numbers[row] < 0]:
        finding = f"the model has no class {quote_names(sorted(set(unknown)), 4)}"
        if len(unknown) == len(filled):
            raise UserError(f"{finding}, but {quote_names(classes, 4)}")
        hint = did_you_mean(unknown[0], classes)
        log.warning("%s: %s, so %s of its labels count as errors%s", path.name, finding, f"{len(unknown):,}", hint)
    if lost := [row for row in filled if not batch_ids.iloc[row].strip()]:
        raise UserError(f"{table.row(lost[0])} has no batch: copy it from the other rows")
    return [(paths.iloc[row], numbers[row], batch_ids.iloc[row].strip().lower()) for row in filled]
