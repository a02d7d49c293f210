"""Labels as a column of 0 and 1 for each class."""

import re

import numpy as np
import pandas as pd

from calib_lightning.base.errors import UserError, listed
from calib_lightning.tables.headers import TRUTH, has_role, key, parse
from calib_lightning.tables.table import Table, as_name


def one_hot_labels(table: Table, unnamed: list[str]) -> tuple[list[str], pd.Categorical] | None:
    """Returns the columns and each row's class: of those such as `label_cat`, or else of the `unnamed` ones."""
    families: dict[str, dict[str, str]] = {}
    for column in table.columns:
        cuts = [gap.end() for gap in re.finditer(r"[_. ]", column) if has_role(column[: gap.end()], TRUTH)]
        if cuts and table.is_numeric(column):
            families.setdefault(key(column[: cuts[-1]]), {})[column] = column[cuts[-1] :]
    for family in (*families.values(), {each: parse(each).name or each for each in unnamed}):
        columns = list(family)
        if len(columns) < 2 or not all(np.isin(np.nan_to_num(table.sample(each)), (0, 1)).all() for each in columns):
            continue
        values = table.numbers(columns)
        if len(bad := np.flatnonzero((values.max(axis=1) != 1) | (np.count_nonzero(values, axis=1) != 1))):
            raise UserError(f"{table.row(bad[0])} must have a single 1 among the labels {listed(columns, 3)}")
        return columns, pd.Categorical(np.array([*map(as_name, family.values())])[values.argmax(axis=1)])
    return None
