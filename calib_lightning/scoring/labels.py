"""The true labels."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from calib_lightning.base.errors import UserError, listed
from calib_lightning.scoring.settings import ScoreSettings
from calib_lightning.tables.headers import ID, ROW_NUMBER, TRUTH, has_role, key
from calib_lightning.tables.one_hot import one_hot_labels
from calib_lightning.tables.table import Table, is_integer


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
