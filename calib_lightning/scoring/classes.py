"""The true labels, and which class each column is about. A header's name or number beats its place."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from os.path import commonprefix
from typing import Self

import numpy as np
import pandas as pd

from calib_lightning.base import UserError, format_override, quote_names
from calib_lightning.scoring.settings import ScoreSettings
from calib_lightning.tables import (
    ID_HEADERS,
    ROW_NUMBER_HEADERS,
    TRUTH_HEADERS,
    UNNAMED_COLUMN,
    Table,
    as_name,
    has_role,
    header_key,
    is_integer,
    match_names,
    one_hot_labels,
    parse_header,
)

_NEGATIVE_AND_POSITIVE = [
    ("0", "1"),
    ("-1", "1"),
    ("false", "true"),
    ("no", "yes"),
    ("negative", "positive"),
    ("neg", "pos"),
]
# 0 for each word that means the negative class, and 1 for the positive.
POLARITY = {word: side for pair in _NEGATIVE_AND_POSITIVE for side, word in enumerate(pair)}
_MOST_CLASSES_TO_TYPE = 100  # In a setting that a message suggests.


@dataclass(frozen=True)
class Labels:
    """The true label of each row, with the table and columns that it was read from."""

    table: Table
    columns: list[str]  # Several, if they are one-hot.
    names: pd.Categorical

    @property
    def distinct(self) -> list[str]:
        return list(self.names.categories)

    @property
    def are_numbers(self) -> bool:
        return all(map(is_integer, self.distinct))

    def at(self, rows: np.ndarray) -> Self:
        """Return the labels of these `rows`, in that order."""
        return replace(self, table=self.table.at(rows), names=self.names[rows])

    def lowered(self, offset: int) -> Self:
        """Return the labels less `offset`. They must be numbers."""
        if not self.are_numbers:
            raise UserError(
                f"score.label_offset is for labels that are numbers, not for {quote_names(self.distinct, 3)}"
            )
        return replace(self, names=self.names.rename_categories([str(int(name) - offset) for name in self.distinct]))


@dataclass(frozen=True)
class Classes:
    """The class that each column of predictions is about."""

    names: list[str]  # In the columns' order.
    by_number: dict[int, int]  # The column that a label means if it is a number and no class's name.
    headers: list[str]  # What the headers alone call them.

    def columns_of(self, labels: Labels) -> np.ndarray:
        """Return the column of each row's label, [N], and refuse a label that has none.

        All labels are read in one way, whichever fits the most rows: as names, as yes and no, or as numbers.
        """
        counts = np.bincount(labels.names.codes, minlength=len(labels.distinct))
        best_reading = max(self._readings(labels.distinct), key=lambda reading: counts[reading >= 0].sum())
        places = best_reading[labels.names.codes]
        if len(bad_rows := np.flatnonzero(places < 0)):
            row = bad_rows[0]
            raise UserError(
                f"{labels.table.row(row)} has the label {labels.names[row]!r}, and the {len(self.names)} classes "
                f"are {quote_names(self.names)}: {self._remedy(labels, len(bad_rows))}"
            )
        return places

    def _readings(self, labels: list[str]) -> list[np.ndarray]:
        """Return each label's column, or −1, for each way of reading the labels."""
        by_number = [self.by_number.get(int(label), -1) if is_integer(label) else -1 for label in labels]
        return [np.array(places) for places in (*ways_to_match(labels, self.names), by_number)]

    def _remedy(self, labels: Labels, rows: int) -> str:
        """Return what to do about so many `rows` whose label has no column."""
        if any("|" in label for label in labels.distinct):
            return "if a row can have several labels, give each a 0/1 column, and list those in score.label=[…]"
        if labels.are_numbers:
            for offset, direction in ((1, "higher"), (-1, "lower")):
                if any((reading >= 0).all() for reading in self._readings(labels.lowered(offset).distinct)):
                    return f"if the labels count from one {direction} than the columns, set score.label_offset={offset}"
        if rows == len(labels.names) and len(labels.distinct) == len(self.names) <= _MOST_CLASSES_TO_TYPE:
            return f"name the classes in the columns' order, as in {format_override('score.classes', labels.distinct)}"
        return "mend it, or name the classes in the columns' order with score.classes"

    def setting_for(self, meant: np.ndarray, labels: dict[int, str]) -> str | None:
        """Return the setting that would put the classes in another order, or None if no setting can.

        Column k is really about the class of column `meant[k]`. `labels` has each column's true label as it is spelt.
        """
        if len(meant) > _MOST_CLASSES_TO_TYPE:
            return "score.classes= to a file that lists the classes in their true order"
        if self.headers and all(map(is_integer, self.headers)):
            in_order = np.argsort([int(header) for header in self.headers])
            return format_override("score.classes", [labels.get(place, self.names[place]) for place in meant[in_order]])
        if all(map(is_integer, labels.values())) and self.by_number:
            true_column = np.argsort(meant)
            names = [self.names[true_column[place]] for _, place in sorted(self.by_number.items())]
            return format_override("score.classes", names)
        return None


def find_labels(table: Table, is_labels_file: bool, classes: Collection[str], settings: ScoreSettings) -> Labels:
    """Find the true labels: in the column that the settings or the headers name, or else in one-hot columns.

    If the table `is_labels_file`, with no predictions, its only column beside the ids will do under any header.
    `classes` are the words that may name a class, even if they look like a missing value.
    """
    if isinstance(settings.label, str):
        label_column: str | None = table.named(settings.label, "score.label")
    elif {"label", "uncertainty", "abstain"} <= set(table.columns):
        raise UserError(
            f"{table.path} was written by task=predict, so its column 'label' has the model's own answers: give the "
            "true labels with labels= or score.label=. If you have corrected that column, set score.label=label"
        )
    else:
        named = [column for column in table.columns if has_role(column, TRUTH_HEADERS)]
        without_fractions = [column for column in named if not table.has_fractions(column)]
        label_column = table.with_role(TRUTH_HEADERS, "score.label", without_fractions if len(named) > 1 else named)
    if label_column is None:
        id_keys = {*ID_HEADERS, *ROW_NUMBER_HEADERS, header_key(settings.id or "")}
        candidates = [column for column in table.columns if header_key(column) not in id_keys] if is_labels_file else []
        try:
            one_hot = one_hot_labels(table, [column for column in candidates if table.is_numeric(column)])
        except UserError as error:
            raise UserError(f"{error}{_if_several_labels(table)}") from error
        if one_hot:
            return Labels(table, *one_hot)
        if len(candidates) != 1:
            raise UserError(
                f"found no true labels among the columns {quote_names(table.columns)} of {table.path}: name their "
                f"column with score.label=, or their file with labels={_if_several_labels(table)}"
            )
        (label_column,) = candidates
    return Labels(table, [label_column], table.names(label_column, classes))


def _if_several_labels(table: Table) -> str:
    """Return a sentence with the setting that reads the table's 0/1 columns as labels, if it has several."""
    columns = [
        column
        for column in table.columns
        if np.isin(np.nan_to_num(table.sample(column)), (-1, 0, 1)).all()
        and not np.isnan(table.sample(column)).all()
        and parse_header(column).stem in ("", "class", UNNAMED_COLUMN)
    ]
    if len(columns) < 2:
        return ""
    return f". If a row can have several labels, or none, set {format_override('score.label', columns)}"


def match_classes(columns: list[str], labels: Labels, class_list: list[str] | None) -> Classes:
    """Return the classes of a file that has a column for each. `class_list` is `score.classes`."""
    headers = header_names(columns, [*labels.distinct, *(class_list or ())])
    order, first_number = _numbering(headers)
    if class_list is None:
        start = 0 if "0" in labels.distinct else first_number
        by_number = {} if any(map(is_integer, headers)) else dict(enumerate(order, start))
        return Classes(headers, by_number, headers)

    # Headers that are all numbers give only an order, unless the list has those very numbers.
    if not all(map(is_integer, headers)) or class_list == headers:
        places = match_names(class_list, headers)
        moved = [
            name for name, place, usual in zip(class_list, places, order, strict=False) if place not in (-1, usual)
        ]
        if places and min(places) >= 0:
            order = places
        elif moved:
            raise UserError(
                f"score.classes has {moved[0]!r} in another place than the headers {quote_names(headers)} have, and "
                "other names too: spell them all as the headers do"
            )
    names = [name for _, name in sorted(zip(order, class_list, strict=True))]
    by_number = {} if any(map(is_integer, class_list)) else dict(enumerate(order))
    return Classes(names, by_number, headers)


def match_binary_classes(column: str, labels: Labels, class_list: list[str] | None, positive: str | None) -> Classes:
    """Return the classes of a file that has one column alone. The class that it is about comes second.

    `class_list` is `score.classes`, and `positive` is `score.positive`.
    """
    counts = labels.names.value_counts().sort_values(ascending=False, kind="stable")
    names = class_list or list(counts.index[:2])  # Any third is a fault, which is named later.
    positive_name = as_name(positive) if positive is not None else header_names([column], names)[0]
    place = match_names([positive_name], names)[0]
    side = POLARITY.get(positive_name.casefold())
    if class_list and (place >= 0 or positive is None):
        order = [1, 0] if place == 0 else [0, 1]
        by_number = {} if any(map(is_integer, class_list)) else dict(enumerate(order))
        return Classes([class_list[index] for index in order], by_number, [])
    for pair in _NEGATIVE_AND_POSITIVE:
        if {name.casefold() for name in names} <= set(pair) and (side is not None or positive is None):
            return Classes(list(reversed(pair) if side == 0 else pair), {}, [])
    if place >= 0:
        negative_name = names[1 - place] if len(names) > 1 else f"not {names[0]}"
        return Classes([negative_name, names[place]], {}, [])
    if len(counts) > 2:
        raise UserError(
            f"the column {column!r} alone cannot score the {len(counts)} classes {quote_names(counts.index)}: give "
            "one for each with score.columns=, or the answers with score.predicted= and score.confidence="
        )
    choices = " or ".join(format_override("score.positive", name) for name in names)
    raise UserError(f"the column {column!r} is about one of two classes: say which, with {choices}")


def ways_to_match(labels: Sequence[str], names: Sequence[str]) -> Iterator[list[int]]:
    """Yield each label's place among the `names`, or −1, once for each way of matching them.

    The first way is by name. If the names mean no and yes, there is one more for each such pair of words.
    """
    yield match_names(labels, names)
    sides = [POLARITY.get(name.casefold(), -1) for name in names]
    if sorted(sides) == [0, 1]:
        words = [label.casefold() for label in labels]
        for pair in _NEGATIVE_AND_POSITIVE:
            yield [sides.index(pair.index(word)) if word in pair else -1 for word in words]


def header_names(columns: list[str], class_names: Sequence[str]) -> list[str]:
    """Return the class that each header names, such as `cat` for `prob_cat`.

    That is the header less its stem or, if it matches more of the `class_names`, less something else that all share.
    """
    headers = [parse_header(column) for column in columns]
    options = []
    if len({header.stem for header in headers}) == 1:
        options.append([header.name for header in headers])
    lower_case = [column.lower() for column in columns]
    prefix_length = _shared_prefix_length(lower_case)
    suffix_length = _shared_prefix_length([column[::-1] for column in lower_case])
    for from_start in range(prefix_length + 1):
        for from_end in {0, suffix_length}:
            options.append([column[from_start : len(column) - from_end] for column in columns])
    options = [[as_name(name) for name in names] for names in options]
    usable = [names for names in options if all(names) and len(set(names)) == len(names)]

    def count_matches(names: list[str]) -> int:
        return max(len(set(places) - {-1}) for places in ways_to_match(class_names, names))

    return max(usable or [columns], key=count_matches)


def _shared_prefix_length(texts: list[str]) -> int:
    """Return the length of the start that all share, less any last digits, which belong to a class's number."""
    return len(commonprefix(texts).rstrip("0123456789"))  # noqa: RUF071


def _numbering(names: list[str]) -> tuple[list[int], int]:
    """Return the columns' places by rising number, and the number that the first one counts as.

    Names such as `c1, c2` must count up from 0 or 1. Any others count from 0, in the order in which they stand.
    """
    if all(map(is_integer, names)):
        return np.argsort([int(name) for name in names]).tolist(), 0
    numbers = [int(digits[0]) for name in names if (digits := re.search(r"\d+", name))]
    if sorted(numbers) in (list(range(len(names))), list(range(1, len(names) + 1))):
        return np.argsort(numbers).tolist(), min(numbers)
    return list(range(len(names))), 0
