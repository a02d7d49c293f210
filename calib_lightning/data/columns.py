"""The columns that describe a table's images: their settings, and their groups and slices."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
import pandas as pd

from calib_lightning.base.errors import UserError
from calib_lightning.inputs import limits
from calib_lightning.tables.headers import key
from calib_lightning.tables.table import Table, as_name, is_missing

_BLANK = "(blank)"


@dataclass(frozen=True)
class Columns:
    """Headers as the user has typed them. None is found by its header, but for the groups, of which there are none."""

    image: str | None = None
    label: str | None = None
    split: str | Literal[False] | None = None
    group: str | None = None
    slices: tuple[str, ...] = ()
    are_inherited: bool = False  # Whether they were typed for another table, so that this one may lack some.

    @property
    def named(self) -> list[str]:
        return [each for each in (self.image, self.label, self.split, self.group, *self.slices) if each]

    def among(self, headers: list[str]) -> Self:
        """Without the inherited ones that a table lacks."""
        lacking = {each for each in self.named if self.are_inherited and key(each) not in map(key, headers)}
        single: dict[str, Any] = {name: None for name, each in vars(self).items() if each in lacking}
        return replace(self, **single, slices=tuple(each for each in self.slices if each not in lacking))

    def groups_in(self, table: Table) -> np.ndarray | None:
        """Spellings that may be one group's are taken to be, since splitting a group is the worse mistake."""
        if self.group is None:
            return None
        names = _names(table, column := table.named(self.group, "data.group_column")).str.casefold()
        if len(blank := np.flatnonzero(names.map(is_missing))):
            raise UserError(f"{table.row(blank[0])} has no group in column {column!r}: give each image one")
        return names.to_numpy(object)

    def slices_in(self, table: Table) -> dict[str, np.ndarray]:
        found = {}
        for given in self.slices:
            values = _names(table, table.named(given, "data.slice_columns")).replace("", _BLANK)
            if (count := values.nunique()) > limits.SLICES:
                raise UserError(
                    f"data.slice_columns: {given!r} has {count:,} different values in {table.path}, and the limit is "
                    f"{limits.SLICES}: put them into ranges"
                )
            found[given] = values.to_numpy(object)
        return found


def _names(table: Table, column: str) -> pd.Series:
    return table.cells[column].astype(object).map(lambda cell: "" if pd.isna(cell) else as_name(cell))
