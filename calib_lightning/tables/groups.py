"""The column that says which rows belong together, such as a patient's, and so are not independent."""

from collections.abc import Collection
from typing import Literal

import numpy as np
import pandas as pd

from calib_lightning.base import UserError, as_typed, listed
from calib_lightning.tables.headers import key
from calib_lightning.tables.table import Table, is_missing

GroupColumn = str | Literal[False] | None  # A header as typed, no groups, or whichever column evidently has them.

_WORDS = ("patient", "participant", "lesion", "group", "subject", "case")
_HEADERS = {word + ending for word in _WORDS for ending in ("", "id", "no", "number")}
_VAGUE = {"lesion", "group", "subject", "case"}  # With only a few values, these more likely name a finding or a topic.
_FEWEST_IF_VAGUE = 5


def may_hold_groups(header: str) -> bool:
    return key(header) in _HEADERS


def group_column(table: Table, asked: GroupColumn, setting: str, taken: Collection[str | None] = ()) -> str | None:
    """Returns the column that was `asked` for, or else the one whose header names groups and whose values repeat.

    Those that are `taken` for something else, such as the labels, are not considered.
    """
    if asked is not None:
        return table.named(asked, setting) if asked else None
    others = {key(each) for each in taken if each}
    found = [each for each in table.columns if may_hold_groups(each) and key(each) not in others]
    if len(found := [each for each in found if _has_groups(table, each)]) > 1:
        raise UserError(
            f"the columns {listed(found)} of {table.path} each group its rows: choose the one with the largest groups, "
            f"as in {as_typed(setting, found[0])}, or none with {setting}=false"
        )
    return found[0] if found else None


def group_names(table: Table, column: str, setting: str) -> np.ndarray:
    """Returns each row's group. Spellings that may be one group's are taken to be, since splitting one is worse."""
    names = table.texts(column).str.casefold()
    if len(blank := np.flatnonzero(names.map(is_missing))):
        raise UserError(
            f"{table.row(blank[0])} has no group in column {column!r}: give each row one, or set {setting}=false"
        )
    return names.to_numpy(object)


def _has_groups(table: Table, column: str) -> bool:
    names = table.texts(column).str.casefold()
    filled = names[~names.map(is_missing).astype(bool)]
    numbers = pd.to_numeric(filled, errors="coerce")
    if numbers.notna().all() and (numbers % 1).any():  # The scores of a class that has such a name.
        return False
    return (_FEWEST_IF_VAGUE if key(column) in _VAGUE else 1) <= filled.nunique() < len(filled)
