"""A table whose cells can be had as numbers or as names, or else are named with their row."""

import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from calib_lightning.base import UserError, as_typed, listed
from calib_lightning.tables.headers import Role, key

_WHOLE_NUMBER = re.compile(r"([+-]?\d+)(?:[.,]0*)?")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]000")
_MISSING = {"", "nan", "na", "n/a", "#n/a", "null", "<na>"}
_SAMPLE = 200  # Rows that show what kind of column it is.


def as_label(cell: object) -> str:
    """Returns the same for `3`, `3.0` and ` 3`, and for any kind of space between two words. `042` and `1,000` stay."""
    text = unicodedata.normalize("NFC", " ".join(str(cell).split()))
    return whole[1] if (whole := _WHOLE_NUMBER.fullmatch(text)) and not _THOUSANDS.fullmatch(text) else text


def as_name(cell: object) -> str:
    """Returns `as_label`, with a whole number in its shortest form."""
    text = as_label(cell)
    return str(int(text)) if re.fullmatch(r"[+-]?\d+", text) else text


def is_missing(name: str) -> bool:
    return name.casefold() in _MISSING


def is_integer(name: str) -> bool:
    return bool(re.fullmatch(r"-?[0-9]+", name))


@dataclass(frozen=True)
class Table:
    path: Path
    cells: pd.DataFrame  # Its index counts rows from 1, as a spreadsheet would show the file.
    has_header: bool = True
    members: Sequence[pd.DataFrame] = ()  # For arrays with three axes, the cells with each member's values in turn.
    group: str = "score"  # Of the settings that messages name.
    _samples: dict[str, np.ndarray] = field(default_factory=dict, init=False)

    def __len__(self) -> int:
        return len(self.cells)

    @cached_property
    def columns(self) -> list[str]:
        return list(self.cells.columns)

    def row(self, place: int | np.integer) -> str:
        return f"row {self.cells.index[place]} of {self.path}"

    def at(self, places: np.ndarray) -> Self:
        return replace(self, cells=self.cells.iloc[places])

    def named(self, given: str, setting: str) -> str:
        """The column that the user has `given`, in any letter case."""
        found = [given] if given in self.cells else [each for each in self.columns if key(each) == key(given)]
        if len(found) != 1:
            raise UserError(f"{setting}: {self.path} has no one column {given!r}, but {listed(found or self.columns)}")
        return found[0]

    def with_role(self, role: Role, setting: str, among: Iterable[str]) -> str | None:
        """The column whose header has this role. Several will do only if they say the same."""
        columns = list(among)
        for keys in role:
            found = sorted((each for each in columns if key(each) in keys), key=lambda each: keys.index(key(each)))
            if not all(self._say_the_same(found[0], other) for other in found[1:]):
                options = " or ".join(as_typed(setting, each) for each in found)
                raise UserError(f"the columns {listed(found)} of {self.path} differ: choose with {options}")
            if found:
                return found[0]
        return None

    def _say_the_same(self, first: str, second: str) -> bool:
        """As a class's number and its name do."""
        pairs = self.cells[[first, second]].drop_duplicates()
        return pairs[first].is_unique and pairs[second].is_unique and not self.has_fractions(first)

    def sample(self, column: str) -> np.ndarray:
        """Of rows from top to bottom, with NaN where a cell is no number."""
        if column not in self._samples:
            self._samples[column] = _numbers(self._sampled[column])
        return self._samples[column]

    def samples(self, columns: Sequence[str]) -> np.ndarray:
        return np.stack([self.sample(each) for each in columns], axis=1)

    @cached_property
    def _sampled(self) -> pd.DataFrame:
        return self.cells.iloc[:: max(1, len(self) // _SAMPLE)]

    def is_numeric(self, column: str) -> bool:
        """Whether it is meant to be: one stray word does not change that."""
        return bool(np.isnan(self.sample(column)).mean() < 0.5)

    def has_fractions(self, column: str) -> bool:
        """Probabilities and logits have them. Labels, ids, folds and epochs do not."""
        values = self.sample(column)
        return bool((values != values.round())[~np.isnan(values)].any())

    def numbers(self, columns: Sequence[str]) -> np.ndarray:
        """[N, len(columns)]. −∞ passes, as the logarithm of zero."""
        values = np.empty((len(self), len(columns)))
        for place, column in enumerate(columns):
            values[:, place] = _numbers(self.cells[column])
        if not (readable := values < np.inf).all():
            rows = np.flatnonzero(~readable.all(axis=1))
            raise self._unreadable(rows[0], columns[readable[rows[0]].argmin()], "number", len(rows))
        return values

    def spellings(self, column: str) -> set[str]:
        return set(map(as_name, self.cells[column].dropna().unique()))

    def texts(self, column: str) -> pd.Series:
        """Returns each cell as a name, and a blank one as the empty string."""
        return self.cells[column].astype(object).map(lambda cell: "" if pd.isna(cell) else as_name(cell))

    def names(
        self, column: str, classes: Collection[str] = (), spell: Callable[[object], str] = as_name
    ) -> pd.Categorical:
        """A word for a missing value, such as NA, is a name only if it is among the `classes`."""
        codes, cells = pd.factorize(self.cells[column])
        names = map(spell, cells.tolist())
        found = pd.Categorical([None if is_missing(name) and name not in classes else name for name in names])
        if len(bad := np.flatnonzero((found := found.take(codes, allow_fill=True)).isna())):
            raise self._unreadable(bad[0], column, "value", len(bad))
        return found

    def _unreadable(self, place: np.integer, column: str, wanted: str, rows: int) -> UserError:
        cell = self.cells[column].iloc[place]
        what = "is empty or NaN" if pd.isna(cell) else f"is {str(cell)!r:.40}"
        others = f", and {rows - 1:,} more rows have a gap" if rows > 1 else ""
        hint = f". If that is a class, list it in {self.group}.classes" * (wanted == "value" and not pd.isna(cell))
        return UserError(f"{self.row(place)} has no {wanted} in column {column!r}: it {what}{others}{hint}")


def _numbers(cells: pd.Series) -> np.ndarray:
    """NaN where a cell is no number. A decimal comma and a percent sign are understood."""
    if not pd.api.types.is_numeric_dtype(cells):
        text = cells.astype("string[pyarrow]").str.strip().str.replace(",", ".").str.replace("−", "-")
        percent, text = text.str.endswith("%").fillna(False), text.str.rstrip("% \u00a0")
        is_number = text.str.fullmatch(r"(?i)[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf)").fillna(False)
        cells = text.where(is_number).astype("float64[pyarrow]").astype("Float64") / np.where(percent, 100, 1)
    return cells.to_numpy(np.float64, na_value=np.nan)
