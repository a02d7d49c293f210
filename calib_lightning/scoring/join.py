"""Matching the rows of a file of labels to those of the predictions."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
import pandas as pd

from calib_lightning.base import UserError, as_typed, listed
from calib_lightning.scoring.settings import ScoreSettings
from calib_lightning.tables import ID, ROW_NUMBER, UNNAMED, Table, as_name, is_integer, key

_Pairs = list[tuple[str, str]]  # A column of the predictions, and the one of the labels that holds the same ids.


def settle_headers(predictions: Table, labels: Table, settings: ScoreSettings) -> tuple[Table, Table]:
    """pandas heads an unnamed column with a number. Such a line is a header if the files are then equally long."""
    if settings.header is not None:
        return predictions, labels
    doubtful = _may_be_headed(predictions), _may_be_headed(labels)
    if all(doubtful) and len(predictions) == len(labels):
        raise UserError(
            f"the first lines of {predictions.path} and {labels.path} could be headers or values: "
            "set score.header=true or score.header=false"
        )
    if doubtful[0] and len(predictions) == len(labels) + 1:
        return _headed(predictions), labels
    return predictions, _headed(labels) if doubtful[1] and len(labels) == len(predictions) + 1 else labels


def _may_be_headed(table: Table) -> bool:
    if table.has_header or table.path.suffix.lower() in (".npy", ".pt", ".pth"):
        return False
    first = [as_name(cell) for cell in table.cells.iloc[0]]
    if len(first) == 1 and not is_integer(first[0]):  # A word that no other row has.
        return not table.is_numeric(table.columns[0]) and (table.cells.iloc[:, 0] == first[0]).sum() == 1
    return first in ([str(place + start) for place in range(len(first))] for start in ((0, 1) if first[1:] else (0,)))


def _headed(table: Table) -> Table:
    header = [as_name(cell) for cell in table.cells.iloc[0]]
    header = [UNNAMED] if header == ["0"] else header  # Which does not mean the class 0.
    return replace(table, cells=table.cells.iloc[1:].set_axis(header, axis=1), has_header=True)


def join(
    predictions: Table, labels: Table, taken: tuple[Collection[str], Collection[str]], settings: ScoreSettings
) -> tuple[np.ndarray, str]:
    """The row of `labels` for each prediction, and how it was found. The columns `taken` in each are no ids."""
    ours, theirs = (
        {key(each): each for each in table.columns if each not in used and not table.has_fractions(each)}
        for table, used in zip((predictions, labels), taken, strict=True)
    )
    pairs = [] if settings.by_row else _id_columns(predictions, labels, ours, theirs, settings.id)
    if not pairs:
        if len(labels) != len(predictions):
            raise UserError(
                f"{predictions.path} has {len(predictions):,} rows and {labels.path} {len(labels):,}, "
                "and they have no column of ids to be joined by (score.id)"
            )
        return np.arange(len(labels)), "row by row" if settings.by_row else "row by row, as the files share no ids"

    remedy = "; score.id= chooses other ids, and score.by_row=true matches the files row by row"
    wanted, offered = _ids(predictions, [each for each, _ in pairs]), _ids(labels, [each for _, each in pairs])
    if wanted.equals(offered) and not wanted.is_unique and settings.id is None:  # Such as a fold's number.
        return np.arange(len(labels)), f"row by row, in which they agree on {listed(dict(pairs))}"
    for table, ids in ((predictions, wanted), (labels, offered)):
        if len(twice := np.flatnonzero(ids.duplicated())):
            raise UserError(f"{table.row(twice[0])} repeats the id {ids[twice[0]]!r}{remedy}")
    for table, ids, other, known in ((predictions, wanted, labels, offered), (labels, offered, predictions, wanted)):
        if len(bad := np.flatnonzero(~ids.isin(known))):
            raise UserError(
                f"the ids do not match: {table.row(bad[0])} has {ids[bad[0]]!r}, which {other.path} has not "
                f"({len(bad):,} such in all){remedy}"
            )
    return offered.get_indexer(wanted), f"joined by {listed(dict.fromkeys(name for pair in pairs for name in pair))}"


def _id_columns(
    predictions: Table, labels: Table, ours: dict[str, str], theirs: dict[str, str], given: str | None
) -> _Pairs:
    """`ours` and `theirs` are the columns that may hold ids, by key. A row's number proves the least."""
    if given is not None:
        return [(predictions.named(given, "score.id"), labels.named(given, "score.id"))]
    if not (predictions.has_header and labels.has_header):
        return []
    shared = {name: (ours[name], theirs[name]) for name in ours if name in theirs}
    if named := [pair for name, pair in shared.items() if name in ID]:
        return named if len(named) == 1 else _agreeing(predictions, labels, named)

    mine, yours = _telling_rows_apart(predictions, ours), _telling_rows_apart(labels, theirs)
    alike = [(one, other) for one in mine for other in yours if mine[one] == yours[other]]
    if alike:
        return _agreeing(predictions, labels, alike)
    others = [pair for name, pair in shared.items() if name not in ROW_NUMBER]
    if others and (not (mine and yours) or _ids(predictions, [each for each, _ in others]).is_unique):
        return others
    if mine and yours:  # They look like ids, so that they do not match needs saying.
        return [(next(iter(mine)), next(iter(yours)))]
    return [pair for name, pair in shared.items() if name in ROW_NUMBER][:1]


def _telling_rows_apart(table: Table, columns: dict[str, str]) -> dict[str, set[str]]:
    """The values of each column that has no two alike."""
    unique = (each for name, each in columns.items() if name not in ROW_NUMBER or not table.is_numeric(each))
    return {each: table.spellings(each) for each in unique if table.cells[each].is_unique}


def _agreeing(predictions: Table, labels: Table, pairs: _Pairs) -> _Pairs:
    """One of several pairs, if all that match the rows do so alike. If none does alone, all together."""
    orders = {}
    for pair in pairs:
        wanted, offered = _ids(predictions, [pair[0]]), _ids(labels, [pair[1]])
        if wanted.is_unique and offered.is_unique and wanted.isin(offered).all():
            orders[offered.get_indexer(wanted).tobytes()] = pair
    if len(orders) > 1:
        choices = " or ".join(as_typed("score.id", pair[0]) for pair in orders.values())
        raise UserError(f"the columns {listed(dict(pairs))} match the rows in different ways: choose with {choices}")
    return list(orders.values()) or pairs


def _ids(table: Table, columns: list[str]) -> pd.Index:
    names = [np.asarray(table.names(column, table.spellings(column))) for column in columns]
    return pd.Index(names[0] if len(names) == 1 else [", ".join(row) for row in zip(*names, strict=True)])
