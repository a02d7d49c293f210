"""The true labels, and which class each column is about. A header's name or number beats its place."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from os.path import commonprefix
from typing import Self

import numpy as np
import pandas as pd

from calib_lightning.base import UserError, as_typed, listed
from calib_lightning.scoring.settings import ScoreSettings
from calib_lightning.tables import (
    ID,
    ROW_NUMBER,
    TRUTH,
    Table,
    as_name,
    has_role,
    is_integer,
    key,
    match_names,
    one_hot_labels,
    parse,
)

_NEGATIVE_AND_POSITIVE = [
    *(("0", "1"), ("-1", "1"), ("false", "true"), ("no", "yes")),
    *(("negative", "positive"), ("neg", "pos")),
]
POLARITY = {word: side for pair in _NEGATIVE_AND_POSITIVE for side, word in enumerate(pair)}
_MOST_TO_TYPE = 100  # Classes, in a suggested setting.


@dataclass(frozen=True)
class Labels:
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
        return replace(self, table=self.table.at(rows), names=self.names[rows])

    def lowered(self, offset: int) -> Self:
        if not self.are_numbers:
            raise UserError(f"score.label_offset is for labels that are numbers, not for {listed(self.distinct, 3)}")
        return replace(self, names=self.names.rename_categories([str(int(name) - offset) for name in self.distinct]))


def find_labels(table: Table, alone: bool, classes: Collection[str], settings: ScoreSettings) -> Labels:
    """`alone` is whether the table is a file of labels, with no predictions. `classes` are words that may name one."""
    if settings.label is not None:
        column: str | None = table.named(settings.label, "score.label")
    else:
        named = [each for each in table.columns if has_role(each, TRUTH)]
        whole = [each for each in named if not table.has_fractions(each)]
        column = table.with_role(TRUTH, "score.label", whole if whole or len(named) > 1 else named)
    if column is None:
        taken = {*ID, *ROW_NUMBER, key(settings.id or "")}
        others = [each for each in table.columns if key(each) not in taken] if alone else []
        if one_hot := one_hot_labels(table, [each for each in others if table.is_numeric(each)]):
            return Labels(table, *one_hot)
        column = others[0] if len(others) == 1 else None
    if column is None:
        raise UserError(
            f"found no true labels among the columns {listed(table.columns)} of {table.path}: name their column with "
            "score.label=, or their file with labels=. There must be one label for each row"
        )
    return Labels(table, [column], table.names(column, classes))


def spellings_of(labels: Sequence[str], names: Sequence[str]) -> Iterator[list[int]]:
    """Each label's place among the `names`: by its name and, if those mean no and yes, by each such pair of words."""
    yield match_names(labels, names)
    sides = [POLARITY.get(name.casefold(), -1) for name in names]
    for pair in _NEGATIVE_AND_POSITIVE if sorted(sides) == [0, 1] else ():
        yield [sides.index(pair.index(each)) if each in pair else -1 for each in map(str.casefold, labels)]


def header_names(columns: list[str], known: Sequence[str]) -> list[str]:
    """The headers less their stem or, if that matches more of the `known` names, less something else that all share."""
    parsed = [*map(parse, columns)]
    options = [[each.name for each in parsed]] if len({each.stem for each in parsed}) == 1 else []
    folded = [each.lower() for each in columns]
    lead, tail = (len(commonprefix([each[::way] for each in folded]).rstrip("0123456789")) for way in (1, -1))  # noqa: RUF071
    options += [[each[i : len(each) - j] for each in columns] for i in range(lead + 1) for j in {0, tail}]
    names = ([*map(as_name, each)] for each in options)
    distinct = [each for each in names if all(each) and len(set(each)) == len(each)] or [columns]
    return max(distinct, key=lambda each: max(len(set(way) - {-1}) for way in spellings_of(known, each)))


@dataclass(frozen=True)
class Classes:
    names: list[str]  # In the columns' order.
    by_number: dict[int, int]  # The column that a label means if it is a number and no class's name.
    headers: list[str]  # What the headers alone call them.

    def columns_of(self, labels: Labels) -> np.ndarray:
        """The column of each row's label. All labels are read in one way: as names, as yes and no, or as numbers."""
        counts = np.bincount(labels.names.codes, minlength=len(labels.distinct))
        places = max(self._ways(labels.distinct), key=lambda each: counts[each >= 0].sum())[labels.names.codes]
        if len(bad := np.flatnonzero(places < 0)):
            raise UserError(
                f"{labels.table.row(bad[0])} has the label {labels.names[bad[0]]!r}, and the {len(self.names)} classes "
                f"are {listed(self.names)}: {self._remedy(labels, len(bad))}"
            )
        return places

    def _ways(self, labels: list[str]) -> list[np.ndarray]:
        by_number = [self.by_number.get(int(each), -1) if is_integer(each) else -1 for each in labels]
        return [np.array(way) for way in (*spellings_of(labels, self.names), by_number)]

    def _remedy(self, labels: Labels, rows: int) -> str:
        for offset in (1, -1) if labels.are_numbers else ():
            if any((way >= 0).all() for way in self._ways(labels.lowered(offset).distinct)):
                way = "higher" if offset > 0 else "lower"
                return f"if the labels count from one {way} than the columns, set score.label_offset={offset}"
        if rows == len(labels.names) and len(labels.distinct) == len(self.names) <= _MOST_TO_TYPE:
            return f"name the classes in the columns' order, as in {as_typed('score.classes', labels.distinct)}"
        return "mend it, or name the classes in the columns' order with score.classes"

    def setting_for(self, meant: np.ndarray, labels: dict[int, str]) -> str | None:
        """What to type if each column is really about the class of the column `meant`. `labels` are by column."""
        if len(meant) > _MOST_TO_TYPE:
            return "score.classes= to a file that lists the classes in their true order"
        if self.headers and all(map(is_integer, self.headers)):
            in_order = np.argsort([*map(int, self.headers)])
            return as_typed("score.classes", [labels.get(each, self.names[each]) for each in meant[in_order]])
        if all(map(is_integer, labels.values())) and self.by_number:
            source = np.argsort(meant)
            return as_typed("score.classes", [self.names[source[each]] for _, each in sorted(self.by_number.items())])
        return None


def match_classes(columns: list[str], labels: Labels, given: list[str] | None) -> Classes:
    """For a column of each class. `given` is `score.classes`."""
    own = header_names(columns, [*labels.distinct, *(given or ())])
    order, first = _numbering(own)
    if given is None:
        start = 0 if "0" in labels.distinct else first
        return Classes(own, {} if any(map(is_integer, own)) else dict(enumerate(order, start)), own)

    named = [] if all(map(is_integer, own)) and given != own else match_names(given, own)
    if named and min(named) >= 0:
        order = named
    elif moved := [name for name, place, usual in zip(given, named, order, strict=False) if place not in (-1, usual)]:
        raise UserError(
            f"score.classes has {moved[0]!r} in another place than the headers {listed(own)} have, and other names "
            "too: spell them all as the headers do"
        )
    names = [name for _, name in sorted(zip(order, given, strict=True))]
    return Classes(names, {} if any(map(is_integer, given)) else dict(enumerate(order)), own)


def _numbering(names: list[str]) -> tuple[list[int], int]:
    """The columns by rising number, and the first number. Names that are not numbered count from 0 as they stand."""
    found = [re.findall(r"\d+", name) for name in names]
    if all(map(is_integer, names)):
        return np.argsort([*map(int, names)]).tolist(), 0
    numbers = [int(each[0]) for each in found if each]
    if sorted(numbers) in (list(range(start, start + len(names))) for start in (0, 1)):
        return np.argsort(numbers).tolist(), min(numbers)
    return list(range(len(names))), 0


def two_classes(column: str, labels: Labels, given: list[str] | None, positive: str | None) -> Classes:
    """For one column alone. The class that it is about comes second."""
    counts = labels.names.value_counts().sort_values(ascending=False, kind="stable")
    names = given or list(counts.index[:2])  # Any third is a fault, which is named later.
    wanted = as_name(positive) if positive is not None else header_names([column], names)[0]
    place, side = match_names([wanted], names)[0], POLARITY.get(wanted.casefold())
    if given and (place >= 0 or positive is None):
        order = [1, 0] if place == 0 else [0, 1]
        by_number = {} if any(map(is_integer, given)) else dict(enumerate(order))
        return Classes([given[each] for each in order], by_number, [])
    for pair in _NEGATIVE_AND_POSITIVE:
        if {name.casefold() for name in names} <= set(pair) and (side is not None or positive is None):
            return Classes(list(reversed(pair) if side == 0 else pair), {}, [])
    if place >= 0:
        return Classes([names[1 - place] if names[1:] else f"not {names[0]}", names[place]], {}, [])
    if len(counts) > 2:
        raise UserError(
            f"the column {column!r} alone cannot score the {len(counts)} classes {listed(counts.index)}: give one for "
            "each with score.columns=, or the answers with score.predicted= and score.confidence="
        )
    choices = " or ".join(as_typed("score.positive", name) for name in names)
    raise UserError(f"the column {column!r} is about one of two classes: say which, with {choices}")
