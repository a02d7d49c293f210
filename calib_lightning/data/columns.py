"""The columns that describe a table's images: their settings, and their groups and slices."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np

from calib_lightning.base.errors import UserError
from calib_lightning.inputs import limits
from calib_lightning.tables.groups import GroupColumn, group_column, group_names
from calib_lightning.tables.headers import key
from calib_lightning.tables.table import Table

_BLANK, _GROUP_SETTING = "(blank)", "data.group_column"


@dataclass(frozen=True)
class Columns:
    """Headers as the user has typed them. None is found by its header, and False is not looked for."""

    image: str | None = None
    label: str | None = None
    split: str | Literal[False] | None = None
    group: GroupColumn = None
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

    def group_in(self, table: Table, *taken: str | None) -> str | None:
        """Returns the column of groups, which is none of those that are `taken`."""
        return group_column(table, self.group, _GROUP_SETTING, [*taken, *self.slices])

    def slices_in(self, table: Table) -> dict[str, np.ndarray]:
        found = {}
        for given in self.slices:
            values = table.texts(table.named(given, "data.slice_columns")).replace("", _BLANK)
            if (count := values.nunique()) > limits.SLICES:
                raise UserError(
                    f"data.slice_columns: {given!r} has {count:,} different values in {table.path}, and the limit is "
                    f"{limits.SLICES}: put them into ranges"
                )
            found[given] = values.to_numpy(object)
        return found


def groups_in(table: Table, column: str | None) -> np.ndarray | None:
    return None if column is None else group_names(table, column, _GROUP_SETTING)
