"""A table whose cells can be had as numbers or as names, or else are named with their row."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from calib_lightning.base.errors import UserError

_WHOLE_NUMBER = re.compile(r"([+-]?\d+)(?:[.,]0*)?")
_MISSING = {"", "nan", "na", "n/a", "#n/a", "null", "<na>"}


def key(header: str) -> str:
    """The same for `True Label` and `true_label`."""
    return re.sub(r"[\W_]+", "", header.casefold())


def as_name(cell: object) -> str:
    """The same for `3`, `3.0` and ` 3`."""
    text = unicodedata.normalize("NFC", str(cell).strip())
    return str(int(whole[1])) if (whole := _WHOLE_NUMBER.fullmatch(text)) else text


def listed(names: Iterable[str], most: int = 12) -> str:
    shown = [repr(str(name)) for name in names]
    return ", ".join(shown[:most]) + ", …" * (len(shown) > most)


@dataclass(frozen=True)
class Table:
    path: Path
    cells: pd.DataFrame  # Its index counts rows from 1, as a spreadsheet would show the file.

    @property
    def columns(self) -> list[str]:
        return list(self.cells.columns)

    def row(self, place: int | np.integer) -> str:
        return f"row {self.cells.index[place]} of {self.path}"

    def find(self, usual: Sequence[str], given: str | None = None, setting: str = "") -> str | None:
        """The column that the user has `given`, or else the first with one of the `usual` keys."""
        if given in self.columns:
            return given
        for wanted in usual if given is None else [key(given)]:
            if len(found := [column for column in self.columns if key(column) == wanted]) > 1:
                raise UserError(f"{self.path} has the columns {listed(found)}: choose one with {setting}")
            if found:
                return found[0]
        if given is not None:
            raise UserError(f"{setting}: {self.path} has no column {given!r}, only {listed(self.columns)}")
        return None

    def is_numeric(self, column: str) -> bool:
        """Whether it is meant to be: one stray word does not change that."""
        return bool(_numbers(self.cells[column].head(100)).notna().mean() > 0.5)

    def numbers(self, columns: list[str]) -> np.ndarray:
        """[N, len(columns)]. −∞ passes, as the logarithm of zero."""
        values = np.empty((len(self.cells), len(columns)))
        for place, column in enumerate(columns):
            values[:, place] = _numbers(self.cells[column]).to_numpy(np.float64, na_value=np.nan)
        if len(bad := np.argwhere(~(values < np.inf))):
            raise self._unreadable(bad[0, 0], columns[bad[0, 1]], "number", len(np.unique(bad[:, 0])))
        return values

    def names(self, column: str) -> pd.Categorical:
        codes, cells = pd.factorize(self.cells[column])
        names = [None if (name := as_name(cell)).casefold() in _MISSING else name for cell in cells.tolist()]
        found = pd.Categorical(names).take(codes, allow_fill=True)
        if len(bad := np.flatnonzero(found.isna())):
            raise self._unreadable(bad[0], column, "value", len(bad))
        return found

    def _unreadable(self, place: np.integer, column: str, wanted: str, rows: int) -> UserError:
        cell = self.cells[column].iloc[place]
        what = "is empty or NaN" if pd.isna(cell) else f"is {str(cell)!r:.40}"
        others = f", and {rows - 1:,} more rows have a gap" if rows > 1 else ""
        return UserError(f"{self.row(place)} has no {wanted} in column {column!r}: it {what}{others}")


def _numbers(cells: pd.Series) -> pd.Series:
    """NaN where a cell is no number. A decimal comma and a percent sign are understood."""
    if pd.api.types.is_numeric_dtype(cells):
        return cells
    text = cells.astype("string[pyarrow]").str.strip().str.replace(",", ".").str.replace("−", "-")
    percent, text = text.str.endswith("%").fillna(False), text.str.rstrip("% \u00a0")
    is_number = text.str.fullmatch(r"(?i)[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf)").fillna(False)
    return text.where(is_number).astype("float64[pyarrow]").astype("Float64") / np.where(percent, 100, 1)
