"""Reading a file of predictions and its true labels into log-probabilities, with an account of how it was read."""

import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from calib_lightning.base import UserError, format_override, quote_names
from calib_lightning.scoring import answers
from calib_lightning.scoring.classes import Classes, Labels, find_labels, match_binary_classes, match_classes
from calib_lightning.scoring.columns import Columns
from calib_lightning.scoring.join import join_rows, read_both_tables
from calib_lightning.scoring.layouts import Layout, find_layouts
from calib_lightning.scoring.settings import ScoreSettings
from calib_lightning.scoring.values import read_answer_probs, read_class_log_probs
from calib_lightning.tables import (
    ANSWER_HEADERS,
    ID_HEADERS,
    Table,
    as_name,
    find_better_class_order,
    find_group_column,
    header_key,
    numbered_families,
    parse_header,
    read_classes,
    read_group_names,
)

_GROUP_SETTING = "score.group"
_ROUNDING_ERROR = 0.011  # How far two copies of a probability may differ, if they are written with two decimals.


@dataclass(frozen=True)
class Predictions:
    """The predictions of a file, with their true labels and the words that tell the user how it was read."""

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
        """Return each row's probability of its true class, [N]. Where only the answer's is known, return that."""
        places = self.labels if self.log_probs.shape[1] > 1 else 0
        return np.exp(self.log_probs[np.arange(len(self.labels)), places])


def read_predictions(file: Path, labels_file: Path | None, settings: ScoreSettings) -> Predictions:
    """Read the predictions in `file`. Their true labels are in `labels_file` or, if that is None, beside them."""
    class_list = None
    if settings.classes is not None:
        class_list = [as_name(name) for name in read_classes(settings.classes, "score.classes")]
    if settings.blank is not None or settings.uncertain is not None:
        raise UserError("score.blank and score.uncertain are for 0/1 labels in a list, as in score.label=[a]")
    table, labels_table = read_both_tables(file, labels_file, settings)

    has_labels_file = labels_table is not None
    class_names = _possible_class_names(table, class_list, settings)
    labels = find_labels(table if labels_table is None else labels_table, has_labels_file, class_names, settings)
    if settings.label_offset:
        labels = labels.lowered(settings.label_offset)

    group_table, group_header = find_groups(table, labels_table, [*labels.columns, *labels.distinct], settings)
    groups = read_groups(group_table, group_header)

    taken = {group_header} if has_labels_file else {group_header, *labels.columns}
    candidates = [column for column in table.columns if column not in taken]
    layouts = find_layouts(Columns(table, candidates, labels, class_list or [], settings))

    labels_origin = describe_columns(labels.columns)
    if labels_table is not None:
        prediction_columns = {column for layout in layouts for column in (*layout.columns, *layout.answers)}
        rows, how_joined = join_rows(table, labels_table, (prediction_columns, labels.columns), settings)
        labels = labels.at(rows)
        labels_origin += f" of {labels_table.path.name}, {how_joined}"
        if groups is not None and group_table is labels_table:
            groups = groups[rows]

    predictions = _Reader(table, labels, class_list, settings).read_agreeing(layouts)
    id_keys = ID_HEADERS if settings.id is None else [header_key(settings.id)]
    id_columns = [column for column in table.columns if header_key(column) in id_keys]
    ids = table.cells[id_columns[0]].to_numpy(copy=True) if id_columns else None

    grouped = "" if groups is None else f" in {len(np.unique(groups)):,} groups by {group_header!r}"
    reading = f"{len(table):,} rows{grouped}. {predictions.reading}. True labels: {labels_origin}."
    used = {*layouts[0].columns, *layouts[0].answers}
    # Columns that the files were joined by are named in `labels_origin`.
    if unused := [column for column in candidates if column not in used and repr(column) not in labels_origin]:
        reading += f" Passed over: {quote_names(unused, 6)}."
    return replace(predictions, reading=reading, ids=ids, groups=groups)


@dataclass(frozen=True)
class _Reader:
    """A table with its labels, from which any layout of its columns can be read as `Predictions`."""

    table: Table
    labels: Labels  # In the order of the table's rows.
    given: list[str] | None  # The classes that `score.classes` lists.
    settings: ScoreSettings

    def read_agreeing(self, layouts: list[Layout]) -> Predictions:
        """Read the first layout, and refuse the file unless the others give the same probabilities.

        A file may hold the same predictions twice, as logits and as probabilities.
        """
        if len(layouts) == 1:
            return self._read(layouts[0])
        with suppress(UserError):
            first = self._read(layouts[0])
            others = (self._read(layout).of_true_class() for layout in layouts[1:])
            if all(np.allclose(first.of_true_class(), probs, rtol=0, atol=_ROUNDING_ERROR) for probs in others):
                return first
        choices = " or ".join(layout.setting for layout in layouts)
        raise UserError(f"{self.table.path} has several sets of columns that could be the predictions: set {choices}")

    def _read(self, layout: Layout) -> Predictions:
        """Read one layout. A ranking of all the classes is put back into the classes' order."""
        ranks = None
        source = describe_columns(layout.columns)
        if layout.answers:
            rankings = answers.read_rankings(self.table, layout, set(self.labels.distinct), self.given)
            full_ranking = answers.ranks_of_classes(rankings, self.given)
            if full_ranking is None:
                return self._answers_alone(layout, rankings)
            ranks, classes = full_ranking
            source += f", ranked as in {describe_columns(list(layout.answers))}"
        else:
            classes = self._classes(layout.columns)
        log_probs, kind = read_class_log_probs(self.table, layout.columns, self.settings.values)
        if ranks is not None:
            log_probs = np.take_along_axis(log_probs, ranks, axis=1)

        true_columns = classes.columns_of(self.labels)
        impossible = describe_impossible_rows(self.table, log_probs, true_columns)

        is_one_column = len(layout.columns) == 1
        subject = f"the class {classes.names[1]!r}" if is_one_column else f"{len(classes.names):,} classes"
        reading = f"{kind.capitalize()} of {subject} in {source}"
        if classes.headers and classes.names != classes.headers:
            reading += f", taken for {quote_names(classes.names, 6)}"
        if self.table.members:
            reading += f", with the probabilities averaged over {len(self.table.members)} members"
        warnings = self._order_warnings(log_probs.argmax(axis=1), true_columns, classes, is_one_column)
        return Predictions(log_probs, true_columns, self._strata, classes.names, reading, impossible, warnings)

    @property
    def _strata(self) -> np.ndarray:
        """A number for each row's true class, [N], by which the rows are split evenly."""
        return self.labels.names.codes.astype(np.int64)

    def _classes(self, columns: list[str]) -> Classes:
        """Return the classes that the columns are about. Refuse a number of them that the settings or labels deny."""
        count = max(2, len(columns))  # One column is about two classes.
        members = len(self.table.members)
        if self.given is not None and len(self.given) != count:
            raise UserError(f"score.classes names {len(self.given)} classes, and the file has {count}")
        if self.settings.member_axis is None and count != members == len(self.labels.distinct):
            raise UserError(
                f"the labels have {members} classes, and the last axis in {self.table.path} has {count} entries: set "
                "score.member_axis=2 if those are members, and else to the members' own axis"
            )
        if len(columns) == 1:
            return match_binary_classes(columns[0], self.labels, self.given, self.settings.positive)
        return match_classes(columns, self.labels, self.given)

    def _answers_alone(self, layout: Layout, rankings: np.ndarray) -> Predictions:
        """Read a file that has only some classes' probabilities, keeping each row's answer and its confidence.

        `rankings` [N, columns] names the class that each probability is of.
        """
        probs, kind = read_answer_probs(self.table, layout.columns, self.settings.values)
        predicted = rankings[np.arange(len(rankings)), probs.argmax(axis=1)]
        confidence = probs.max(axis=1)
        is_right, warnings = answers.judge_answers(self.table, predicted, self.labels, self.given, self.settings)
        class_count = len(self.given or {*self.labels.distinct, *rankings.ravel()})
        is_chosen = bool(self.settings.confidence)
        warnings += answers.check_confidence(self.table, layout.columns[0], confidence, class_count, is_chosen)
        answer_columns = describe_columns(list(layout.answers))
        reading = f"Answers in {answer_columns}, with {kind} in {describe_columns(layout.columns)}"
        with np.errstate(divide="ignore"):
            log_probs = np.log(confidence)[:, None]
        is_wrong = (~is_right).astype(np.int64)
        return Predictions(log_probs, is_wrong, self._strata, self.labels.distinct, reading, None, warnings)

    def _order_warnings(
        self, predicted: np.ndarray, true_columns: np.ndarray, classes: Classes, is_one_column: bool
    ) -> list[str]:
        """Return a warning, with the setting to type, if another order of the classes would be far more accurate."""
        better = find_better_class_order(predicted, true_columns, len(classes.names))
        if better is None:
            return []
        meant, better_accuracy = better
        accuracy = (predicted == true_columns).mean()
        columns, first_rows = np.unique(true_columns, return_index=True)
        label_by_column = dict(zip(columns.tolist(), self.labels.names[first_rows], strict=True))
        if is_one_column:
            setting: str | None = format_override("score.positive", classes.names[0])
        else:
            setting = classes.setting_for(meant, label_by_column)
        for offset in (1, -1):  # If an offset does as well, it is the simpler remedy.
            with suppress(UserError):
                if (classes.columns_of(self.labels.lowered(offset)) == predicted).mean() >= better_accuracy:
                    setting = f"score.label_offset={offset + (self.settings.label_offset or 0)}"
        remedy = f"if that is how they are, set {setting}" if setting else "check the headers"
        return [
            f"the accuracy is {accuracy:.3f}, and would be {better_accuracy:.3f} with the classes in another order: "
            f"{remedy}"
        ]


def describe_impossible_rows(table: Table, log_probs: np.ndarray, labels: np.ndarray) -> str | None:
    """Name the rows that give their true class a probability of 0, if there are any. The label −1 is no class."""
    zero_rows = np.flatnonzero((labels >= 0) & (log_probs[np.arange(len(labels)), labels] == -np.inf))
    if not len(zero_rows):
        return None
    return f"{len(zero_rows):,} rows give their true class a probability of 0, such as {table.row(zero_rows[0])}"


def read_groups(table: Table, column: str | None) -> np.ndarray | None:
    """Return each row's group's number, [N], or None if there is no column of groups."""
    if column is None:
        return None
    return np.unique(read_group_names(table, column, _GROUP_SETTING), return_inverse=True)[1]


def find_groups(
    table: Table, labels_table: Table | None, not_groups: list[str], settings: ScoreSettings
) -> tuple[Table, str | None]:
    """Return the table that has the groups, and their column or None. The predictions come before the labels."""
    taken = [*not_groups, *(settings.columns or ()), settings.predicted, settings.confidence]
    header_keys = {header_key(column) for column in table.columns}
    is_elsewhere = labels_table is not None and settings.group and header_key(settings.group) not in header_keys
    column = None if is_elsewhere else find_group_column(table, settings.group, _GROUP_SETTING, taken)
    if column is None and labels_table is not None:
        return labels_table, find_group_column(labels_table, settings.group, _GROUP_SETTING, taken)
    return table, column


def _possible_class_names(table: Table, class_list: list[str] | None, settings: ScoreSettings) -> set[str]:
    """Return every word that may name a class: in `score.classes`, in a header, or in a column of answers."""
    names = set(class_list or ())
    for column in table.columns:
        names |= {column, parse_header(column).name, *re.split(r"[\W_]+", column)}
        holds_answers = header_key(column) in ANSWER_HEADERS[0] or column == settings.predicted
        if holds_answers and not table.is_numeric(column):
            names |= table.spellings(column)
    return names - {""}


def describe_columns(columns: list[str]) -> str:
    """Name the columns for a message: all of them, or only the ends of a long numbered run."""
    if len(columns) > 6 and (families := numbered_families(columns)):
        by_number = families[0]
        first, last = min(by_number), max(by_number)
        if len(by_number) == len(columns) == last - first + 1:
            return f"columns {by_number[first]!r} to {by_number[last]!r}"
    noun = "columns" if len(columns) > 1 else "column"
    return f"{noun} {quote_names(columns, len(columns))}"
