"""A table whose columns can be read as numbers or as names, with errors that point to the row at fault."""

import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from calib_lightning.base import UserError, format_override, quote_names
from calib_lightning.tables.headers import HeaderRole, header_key

_WHOLE_NUMBER = re.compile(r"([+-]?\d+)(?:[.,]0*)?")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]000")  # Its last three zeros may be thousands, and not decimals.
_MISSING_WORDS = {"", "nan", "na", "n/a", "#n/a", "null", "<na>"}
_SAMPLE_ROWS = 200  # About so many rows are looked at to tell what a column holds.


def as_label(cell: object) -> str:
    """Return a cell as text that is the same for `3`, `3.0` and ` 3`, and for any kind of space between two words.

    `042` and `1,000` stay as they are.
    """
    text = unicodedata.normalize("NFC", " ".join(str(cell).split()))
    whole_number = _WHOLE_NUMBER.fullmatch(text)
    return whole_number[1] if whole_number and not _THOUSANDS.fullmatch(text) else text


def as_name(cell: object) -> str:
    """Return a cell as `as_label` does, but with a whole number in its shortest form: `42` for `042`."""
    text = as_label(cell)
    return str(int(text)) if re.fullmatch(r"[+-]?\d+", text) else text


def is_missing(name: str) -> bool:
    """Tell whether a cell's text is blank or a word for a missing value, such as NA."""
    return name.casefold() in _MISSING_WORDS


def is_integer(name: str) -> bool:
    return bool(re.fullmatch(r"-?[0-9]+", name))


@dataclass(frozen=True)
class Table:
    """The cells of a file, with its path for messages."""

    path: Path
    cells: pd.DataFrame  # Its index counts rows from 1, as a spreadsheet would show the file.
    has_header: bool = True
    members: Sequence[pd.DataFrame] = ()  # For arrays with three axes, the cells with each member's values in turn.
    group: str = "score"  # The group of settings that messages name.
    _samples: dict[str, np.ndarray] = field(default_factory=dict, init=False)

    def __len__(self) -> int:
        return len(self.cells)

    @cached_property
    def columns(self) -> list[str]:
        return list(self.cells.columns)

    def row(self, place: int | np.integer) -> str:
        """Return "row 7 of <path>" for a message, numbered as a spreadsheet shows the row at this `place`."""
        return f"row {self.cells.index[place]} of {self.path}"

    def at(self, places: np.ndarray) -> Self:
        """Return a table of the rows at these `places`."""
        return replace(self, cells=self.cells.iloc[places])

    def named(self, header: str, setting: str) -> str:
        """Return the one column that the user means by `header` in a `setting`, in any letter case and punctuation."""
        matches = (
            [header]
            if header in self.cells
            else [column for column in self.columns if header_key(column) == header_key(header)]
        )
        if len(matches) != 1:
            choices = quote_names(matches or self.columns)
            raise UserError(f"{setting}: {self.path} has no one column {header!r}, but {choices}")
        return matches[0]

    def with_role(self, role: HeaderRole, setting: str, among: Iterable[str]) -> str | None:
        """Return the column `among` these whose header has the role, or None. Refuse several that disagree."""
        columns = list(among)
        for keys in role:
            matches = [column for column in columns if header_key(column) in keys]
            matches.sort(key=lambda column: keys.index(header_key(column)))
            if not all(self._say_the_same(matches[0], other) for other in matches[1:]):
                options = " or ".join(format_override(setting, column) for column in matches)
                raise UserError(f"the columns {quote_names(matches)} of {self.path} differ: choose with {options}")
            if matches:
                return matches[0]
        return None

    def _say_the_same(self, first: str, second: str) -> bool:
        """Tell whether two columns' values pair one to one, as a class's number and its name do."""
        pairs = self.cells[[first, second]].drop_duplicates()
        return pairs[first].is_unique and pairs[second].is_unique and not self.has_fractions(first)

    def sample(self, column: str) -> np.ndarray:
        """Return a column's numbers in rows spread from top to bottom, with NaN where a cell is no number."""
        if column not in self._samples:
            self._samples[column] = _as_numbers(self._sampled_cells[column])
        return self._samples[column]

    def samples(self, columns: Sequence[str]) -> np.ndarray:
        """Return the `sample` of each column, [rows, len(columns)]."""
        return np.stack([self.sample(column) for column in columns], axis=1)

    @cached_property
    def _sampled_cells(self) -> pd.DataFrame:
        return self.cells.iloc[:: max(1, len(self) // _SAMPLE_ROWS)]

    def is_numeric(self, column: str) -> bool:
        """Tell whether most of a column's cells are numbers. One stray word does not change that."""
        return bool(np.isnan(self.sample(column)).mean() < 0.5)

    def has_fractions(self, column: str) -> bool:
        """Tell whether a column has fractions, as probabilities and logits do, and labels, ids and folds do not."""
        values = self.sample(column)
        return bool((values != values.round())[~np.isnan(values)].any())

    def numbers(self, columns: Sequence[str]) -> np.ndarray:
        """Return the columns as float64 [N, len(columns)]. Refuse NaN and +∞, but not −∞, the logarithm of zero."""
        values = np.empty((len(self), len(columns)))
        for place, column in enumerate(columns):
            values[:, place] = _as_numbers(self.cells[column])
        readable = values < np.inf
        if not readable.all():
            bad_rows = np.flatnonzero(~readable.all(axis=1))
            bad_column = columns[readable[bad_rows[0]].argmin()]
            raise self._cell_error(bad_rows[0], bad_column, "number", len(bad_rows))
        return values

    def spellings(self, column: str) -> set[str]:
        """Return the distinct names in a column."""
        return set(map(as_name, self.cells[column].dropna().unique()))

    def texts(self, column: str) -> pd.Series:
        """Return each cell as a name, and a blank one as the empty string."""
        return self.cells[column].astype(object).map(lambda cell: "" if pd.isna(cell) else as_name(cell))

    def names(
        self, column: str, classes: Collection[str] = (), spell: Callable[[object], str] = as_name
    ) -> pd.Categorical:
        """Return each cell of a column as a name, and refuse a missing one.

        A word for a missing value, such as NA, is a name only if it is among the `classes`.
        """
        codes, distinct_cells = pd.factorize(self.cells[column])
        spelt = [spell(cell) for cell in distinct_cells.tolist()]
        distinct_names = pd.Categorical([None if is_missing(name) and name not in classes else name for name in spelt])
        names = distinct_names.take(codes, allow_fill=True)
        if len(bad_rows := np.flatnonzero(names.isna())):
            raise self._cell_error(bad_rows[0], column, "value", len(bad_rows))
        return names

    def _cell_error(self, place: np.integer, column: str, wanted: str, rows: int) -> UserError:
        """Return the error for the first of so many `rows` that lack what is `wanted`: a "number" or a "value"."""
        cell = self.cells[column].iloc[place]
        what = "is empty or NaN" if pd.isna(cell) else f"is {str(cell)!r:.40}"
        others = f", and {rows - 1:,} more rows have a gap" if rows > 1 else ""
        may_be_class = wanted == "value" and not pd.isna(cell)
        hint = f". If that is a class, list it in {self.group}.classes" if may_be_class else ""
        return UserError(f"{self.row(place)} has no {wanted} in column {column!r}: it {what}{others}{hint}")


def _as_numbers(cells: pd.Series) -> np.ndarray:
    """Return cells as float64, with NaN where one is no number. A decimal comma and a percent sign are understood."""
    if not pd.api.types.is_numeric_dtype(cells):
        text = cells.astype("string[pyarrow]").str.strip().str.replace(",", ".").str.replace("−", "-")
        is_percent = text.str.endswith("%").fillna(False)
        text = text.str.rstrip("% \u00a0")
        is_number = text.str.fullmatch(r"(?i)[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf)").fillna(False)
        cells = text.where(is_number).astype("float64[pyarrow]").astype("Float64") / np.where(is_percent, 100, 1)
    return cells.to_numpy(np.float64, na_value=np.nan)
