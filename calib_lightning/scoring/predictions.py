"""A file of predictions, read whole."""

import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from calib_lightning.base import UserError, as_typed, listed
from calib_lightning.scoring import answers
from calib_lightning.scoring.classes import Classes, Labels, find_labels, match_classes, two_classes
from calib_lightning.scoring.columns import Columns
from calib_lightning.scoring.join import join, settle_headers
from calib_lightning.scoring.layouts import Layout, find_layouts
from calib_lightning.scoring.settings import ScoreSettings
from calib_lightning.scoring.values import of_answers, of_classes
from calib_lightning.tables import (
    ANSWER,
    ID,
    Table,
    as_name,
    better_order,
    group_column,
    group_names,
    key,
    numbered_families,
    parse,
    read_classes,
    read_table,
)

_GROUP = "score.group"
_ROUNDING = 0.011  # Of a probability that is written with two decimals.


@dataclass(frozen=True)
class Predictions:
    log_probs: np.ndarray  # [N, K]. Where only the answer's is known, [N, 1], with the label 0 if it is right.
    labels: np.ndarray  # [N]
    strata: np.ndarray  # [N], the true class in either case
    classes: list[str]
    reading: str  # How the file was understood, for the user to check.
    impossible: str | None = None  # Names the rows that give their true class a probability of 0.
    warnings: list[str] = field(default_factory=list)
    ids: np.ndarray | None = None  # [N], if the file has a column of them.
    groups: np.ndarray | None = None  # [N], each row's group's number.

    def of_true_class(self) -> np.ndarray:
        """Each row's probability. Where only the answer's is known, that one."""
        places = self.labels if self.log_probs.shape[1] > 1 else 0
        return np.exp(self.log_probs[np.arange(len(self.labels)), places])


def read_predictions(file: Path, labels_file: Path | None, settings: ScoreSettings) -> Predictions:
    given = None if settings.classes is None else [*map(as_name, read_classes(settings.classes, "score.classes"))]
    second = read_table(labels_file, settings.reading) if labels_file else None
    table = read_table(file, settings.reading, None if second is None else len(second))
    if second is not None:
        table, second = settle_headers(table, second, settings)

    is_apart = second is not None
    labels = find_labels(table if second is None else second, is_apart, _words(table, given, settings), settings)
    labels = labels.lowered(settings.label_offset) if settings.label_offset else labels
    group_table, group = _with_groups(table, second, labels, settings)
    free = [each for each in table.columns if (is_apart or each not in labels.columns) and each != group]
    groups = None if group is None else np.unique(group_names(group_table, group, _GROUP), return_inverse=True)[1]
    layouts, origin = find_layouts(Columns(table, free, labels, given or [], settings)), _named(labels.columns)
    if second is not None:
        values = {name for each in layouts for name in (*each.columns, *each.answers)}
        rows, how = join(table, second, (values, labels.columns), settings)
        labels, origin = labels.at(rows), f"{origin} of {second.path.name}, {how}"
        groups = groups[rows] if groups is not None and group_table is second else groups

    found, used = _Reader(table, labels, given, settings).agreed(layouts), {*layouts[0].columns, *layouts[0].answers}
    unused = [each for each in free if each not in used and repr(each) not in origin]
    rest = f" Passed over: {listed(unused, 6)}." if unused else ""
    named = [each for each in table.columns if key(each) in (ID if settings.id is None else [key(settings.id)])]
    ids = table.cells[named[0]].to_numpy(copy=True) if named else None
    grouped = "" if groups is None else f" in {len(np.unique(groups)):,} groups by {group!r}"
    reading = f"{len(table):,} rows{grouped}. {found.reading}. True labels: {origin}.{rest}"
    return replace(found, reading=reading, ids=ids, groups=groups)


def _with_groups(
    table: Table, second: Table | None, labels: Labels, settings: ScoreSettings
) -> tuple[Table, str | None]:
    """Returns the column of groups with its table: that of the predictions or, if it has none, that of the labels."""
    taken = [*labels.columns, *labels.distinct, *(settings.columns or ()), settings.predicted, settings.confidence]
    is_elsewhere = second is not None and settings.group and key(settings.group) not in map(key, table.columns)
    column = None if is_elsewhere else group_column(table, settings.group, _GROUP, taken)
    if column is None and second is not None:
        return second, group_column(second, settings.group, _GROUP, taken)
    return table, column


def _words(table: Table, given: list[str] | None, settings: ScoreSettings) -> set[str]:
    """All that the predictions and the settings may call a class."""
    said = [each for each in table.columns if key(each) in ANSWER[0] or each == settings.predicted]
    cells = (table.spellings(each) for each in said if not table.is_numeric(each))
    headers = ({each, parse(each).name, *re.split(r"[\W_]+", each)} for each in table.columns)
    return set(given or ()).union(*headers, *cells) - {""}


def _named(columns: list[str]) -> str:
    """Every one of them, but for the middle of a numbered run."""
    families = numbered_families(columns) if len(columns) > 6 else []
    if families and len(run := families[0]) == len(columns) == max(run) - min(run) + 1:
        return f"columns {run[min(run)]!r} to {run[max(run)]!r}"
    return f"column{'s' * (len(columns) > 1)} {listed(columns, len(columns))}"


@dataclass(frozen=True)
class _Reader:
    table: Table
    labels: Labels  # In the order of the table's rows.
    given: list[str] | None  # score.classes
    settings: ScoreSettings

    def agreed(self, layouts: list[Layout]) -> Predictions:
        """A file may hold the same predictions twice, as logits and as probabilities."""
        if len(layouts) == 1:
            return self._read(layouts[0])
        with suppress(UserError):
            first = self._read(layouts[0])
            others = (self._read(each).of_true_class() for each in layouts[1:])
            if all(np.allclose(first.of_true_class(), each, 0, _ROUNDING) for each in others):
                return first
        choices = " or ".join(each.setting for each in layouts)
        raise UserError(f"{self.table.path} has several sets of columns that could be the predictions: set {choices}")

    def _read(self, layout: Layout) -> Predictions:
        ranks, where = None, _named(layout.columns)
        if layout.answers:
            named = answers.named_classes(self.table, layout, set(self.labels.distinct), self.given)
            if (whole := answers.unranked(named, self.given)) is None:
                return self._answers_alone(layout, named)
            (ranks, classes), where = whole, f"{where}, ranked as in {_named([*layout.answers])}"
        else:
            classes = self._classes(layout.columns)
        log_probs, kind = of_classes(self.table, layout.columns, self.settings.values)
        log_probs = log_probs if ranks is None else np.take_along_axis(log_probs, ranks, axis=1)

        places, impossible, is_one = classes.columns_of(self.labels), None, len(layout.columns) == 1
        if len(zeros := np.flatnonzero(log_probs[np.arange(len(places)), places] == -np.inf)):
            impossible = (
                f"{len(zeros):,} rows give their true class a probability of 0, such as {self.table.row(zeros[0])}"
            )
        what = f"the class {classes.names[1]!r}" if is_one else f"{len(classes.names):,} classes"
        renamed = f", taken for {listed(classes.names, 6)}" * (
            bool(classes.headers) and classes.names != classes.headers
        )
        pooled = f", with the probabilities averaged over {len(self.table.members)} members" * bool(self.table.members)
        reading = f"{kind.capitalize()} of {what} in {where}{renamed}{pooled}"
        warnings = self._order_warnings(log_probs.argmax(axis=1), places, classes, is_one)
        return Predictions(log_probs, places, self._strata, classes.names, reading, impossible, warnings)

    @property
    def _strata(self) -> np.ndarray:
        return self.labels.names.codes.astype(np.int64)

    def _classes(self, columns: list[str]) -> Classes:
        count, members = max(2, len(columns)), len(self.table.members)
        if self.given is not None and len(self.given) != count:
            raise UserError(f"score.classes names {len(self.given)} classes, and the file has {count}")
        if self.settings.member_axis is None and count != members == len(self.labels.distinct):
            raise UserError(
                f"the labels have {members} classes, and the last axis in {self.table.path} has {count} entries: set "
                "score.member_axis=2 if those are members, and else to the members' own axis"
            )
        if len(columns) == 1:
            return two_classes(columns[0], self.labels, self.given, self.settings.positive)
        return match_classes(columns, self.labels, self.given)

    def _answers_alone(self, layout: Layout, named: np.ndarray) -> Predictions:
        probs, kind = of_answers(self.table, layout.columns, self.settings.values)
        best, confidence = named[np.arange(len(named)), probs.argmax(axis=1)], probs.max(axis=1)
        is_right, warnings = answers.judge(self.table, best, self.labels, self.given, self.settings)
        count, is_given = len(self.given or {*self.labels.distinct, *named.ravel()}), bool(self.settings.confidence)
        warnings += answers.check_confidence(self.table, layout.columns[0], confidence, count, is_given)
        reading = f"Answers in {_named([*layout.answers])}, with {kind} in {_named(layout.columns)}"
        with np.errstate(divide="ignore"):
            log_probs, wrong = np.log(confidence)[:, None], (~is_right).astype(np.int64)
        return Predictions(log_probs, wrong, self._strata, self.labels.distinct, reading, None, warnings)

    def _order_warnings(self, said: np.ndarray, places: np.ndarray, classes: Classes, is_one: bool) -> list[str]:
        if (better := better_order(said, places, len(classes.names))) is None:
            return []
        (meant, accuracy), (columns, rows), now = better, np.unique(places, return_index=True), (said == places).mean()
        spelt = dict(zip(columns.tolist(), self.labels.names[rows], strict=True))
        setting = as_typed("score.positive", classes.names[0]) if is_one else classes.setting_for(meant, spelt)
        for offset in (1, -1):
            with suppress(UserError):
                if (classes.columns_of(self.labels.lowered(offset)) == said).mean() >= accuracy:
                    setting = f"score.label_offset={offset + (self.settings.label_offset or 0)}"
        remedy = f"if that is how they are, set {setting}" if setting else "check the headers"
        return [f"the accuracy is {now:.3f}, and would be {accuracy:.3f} with the classes in another order: {remedy}"]
