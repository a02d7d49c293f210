"""The column that says which rows belong together, such as a patient's, and so are not independent."""

from collections.abc import Collection
from typing import Literal

import numpy as np
import pandas as pd

from calib_lightning.base import UserError, format_override, quote_names
from calib_lightning.tables.headers import header_key
from calib_lightning.tables.table import Table, is_missing

GroupColumn = str | Literal[False] | None  # A header as typed, no groups, or whichever column evidently has them.

_GROUP_WORDS = ("patient", "participant", "lesion", "group", "subject", "case")
_GROUP_HEADERS = {word + ending for word in _GROUP_WORDS for ending in ("", "id", "no", "number")}
# With only a few values, these more likely name a finding or a topic.
_VAGUE_HEADERS = {"lesion", "group", "subject", "case"}
_FEWEST_GROUPS_IF_VAGUE = 5


def may_hold_groups(header: str) -> bool:
    """Tell whether a header is one that groups usually have, such as `Patient ID`."""
    return header_key(header) in _GROUP_HEADERS


def find_group_column(table: Table, asked: GroupColumn, setting: str, taken: Collection[str | None] = ()) -> str | None:
    """Return the column that was `asked` for, or else the one whose header names groups and whose values repeat.

    Those that are `taken` for something else, such as the labels, are not considered.
    """
    if asked is not None:
        return table.named(asked, setting) if asked else None
    taken_keys = {header_key(column) for column in taken if column}
    candidates = [
        column
        for column in table.columns
        if may_hold_groups(column) and header_key(column) not in taken_keys and _has_groups(table, column)
    ]
    if len(candidates) > 1:
        raise UserError(
            f"the columns {quote_names(candidates)} of {table.path} each group its rows: choose the one with the "
            f"largest groups, as in {format_override(setting, candidates[0])}, or none with {setting}=false"
        )
    return candidates[0] if candidates else None


def read_group_names(table: Table, column: str, setting: str) -> np.ndarray:
    """Return each row's group, [N]. Spellings that may be one group's are merged, since splitting one is worse."""
    names = table.texts(column).str.casefold()
    if len(blank_rows := np.flatnonzero(names.map(is_missing))):
        raise UserError(
            f"{table.row(blank_rows[0])} has no group in column {column!r}: give each row one, or set {setting}=false"
        )
    return names.to_numpy(object)


def _has_groups(table: Table, column: str) -> bool:
    """Tell whether a column's values look like groups: some repeat, and they are not fractions."""
    names = table.texts(column).str.casefold()
    filled = names[~names.map(is_missing).astype(bool)]
    numbers = pd.to_numeric(filled, errors="coerce")
    if numbers.notna().all() and (numbers % 1).any():  # The scores of a class that has such a name.
        return False
    fewest_groups = _FEWEST_GROUPS_IF_VAGUE if header_key(column) in _VAGUE_HEADERS else 1
    return fewest_groups <= filled.nunique() < len(filled)
