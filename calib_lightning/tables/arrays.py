"""Named arrays as the columns of one table."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from calib_lightning.base.errors import UserError
from calib_lightning.inputs import limits
from calib_lightning.tables.headers import TRUTH, UNNAMED, has_role
from calib_lightning.tables.table import Table


def side_by_side(path: Path, arrays: dict[str, Any], rows: int | None, member_axis: int | None) -> Table:
    """An array `logits` [N, K] gives the columns `logits_0` and so on. Those of another length are left out."""
    arrays = {name: array for name, array in arrays.items() if array.ndim}
    if not arrays:
        return Table(path, pd.DataFrame())
    labels = [len(each) for name, each in arrays.items() if each.ndim < 3 and has_role(name, TRUTH)]
    rows = labels[0] if labels else rows
    stacks = {name: _by_member(path, each, rows, member_axis) for name, each in arrays.items() if each.ndim > 2}
    if len(counts := {len(stack) for stack in stacks.values()}) > 1:
        raise UserError(f"the arrays in {path} have different numbers of members: {sorted(counts)}")
    members = [
        _frame(path, arrays | {name: stack[member] for name, stack in stacks.items()}, labels)
        for member in range(max(counts, default=1))
    ]
    return Table(path, members[0], list(arrays) != [UNNAMED], members if stacks else ())


def _by_member(path: Path, array: np.ndarray, rows: int | None, axis: int | None) -> np.ndarray:
    """[members, rows, classes]"""
    if array.ndim > 3:
        raise UserError(f"{path} holds an array of shape {list(array.shape)}: save it as [members, rows, classes]")
    limits.check_table(path, max(array.shape), array.size)
    if axis is None:
        possible = [axis for axis in (0, 1) if array.shape[1 - axis] == rows]
        if len(possible) != 1:
            raise UserError(
                f"{path} holds an array of shape {list(array.shape)}, and the labels do not show which axis has its "
                "members: give labels= for each row, and set score.member_axis=0, 1 or 2"
            )
        (axis,) = possible
    return np.moveaxis(array, axis, 0)


def _frame(path: Path, arrays: dict[str, Any], labels: list[int]) -> pd.DataFrame:
    rows, parts = max(map(len, arrays.values())), []
    if labels and any(array.ndim == 2 and len(array) == labels[0] for array in arrays.values()):
        rows = labels[0]  # A list of the classes' names may be longer.
    for name, array in arrays.items():
        if len(array) == rows:
            limits.check_table(path, rows, array.size)
            array = array.astype(str) if array.dtype.kind == "S" else array
            headers = [name] if array.size == rows else [f"{name}_{place}" for place in range(array.shape[1])]
            parts.append(pd.DataFrame(array, copy=False).set_axis(headers, axis=1))
    return pd.concat(parts, axis=1).set_axis(range(1, rows + 1))
