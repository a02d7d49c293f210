"""Matching the rows of a file of labels to those of the predictions."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from calib_lightning.base import UserError, format_override, quote_names
from calib_lightning.scoring.settings import ScoreSettings
from calib_lightning.tables import (
    ID_HEADERS,
    ROW_NUMBER_HEADERS,
    UNNAMED_COLUMN,
    Table,
    as_name,
    header_key,
    is_integer,
    read_table,
)

_Pairs = list[tuple[str, str]]  # A column of the predictions, and the one of the labels that holds the same ids.


def read_both_tables(file: Path, labels_file: Path | None, settings: ScoreSettings) -> tuple[Table, Table | None]:
    """Return the table of predictions, and that of the labels if they have a file of their own."""
    if labels_file is None:
        return read_table(file, settings.reading), None
    labels = read_table(labels_file, settings.reading)
    return _settle_headers(read_table(file, settings.reading, len(labels)), labels, settings)


def _settle_headers(predictions: Table, labels: Table, settings: ScoreSettings) -> tuple[Table, Table]:
    """Return both tables, with a doubtful first row taken for a header if the files are then equally long.

    The doubt arises because pandas heads an unnamed column with a number.
    """
    if settings.header is not None:
        return predictions, labels
    predictions_in_doubt = _may_start_with_header(predictions)
    labels_in_doubt = _may_start_with_header(labels)
    if predictions_in_doubt and labels_in_doubt and len(predictions) == len(labels):
        raise UserError(
            f"the first lines of {predictions.path} and {labels.path} could be headers or values: "
            "set score.header=true or score.header=false"
        )
    if predictions_in_doubt and len(predictions) == len(labels) + 1:
        return _first_row_as_header(predictions), labels
    if labels_in_doubt and len(labels) == len(predictions) + 1:
        return predictions, _first_row_as_header(labels)
    return predictions, labels


def join_rows(
    predictions: Table, labels: Table, taken: tuple[Collection[str], Collection[str]], settings: ScoreSettings
) -> tuple[np.ndarray, str]:
    """Return the row of `labels` for each prediction, [N], and words that tell the user how they were matched.

    `taken` has the columns of each table that hold predictions or labels, and so no ids.
    """
    prediction_columns = _possible_id_columns(predictions, taken[0])
    label_columns = _possible_id_columns(labels, taken[1])
    pairs = [] if settings.by_row else _id_columns(predictions, labels, prediction_columns, label_columns, settings.id)
    if not pairs:
        if len(labels) != len(predictions):
            raise UserError(
                f"{predictions.path} has {len(predictions):,} rows and {labels.path} {len(labels):,}, "
                "and they have no column of ids to be joined by (score.id)"
            )
        return np.arange(len(labels)), "row by row" if settings.by_row else "row by row, as the files share no ids"

    prediction_ids = _row_ids(predictions, [column for column, _ in pairs])
    label_ids = _row_ids(labels, [column for _, column in pairs])
    # Values that repeat, and are the same row by row in both files, are something like a fold's number.
    if prediction_ids.equals(label_ids) and not prediction_ids.is_unique and settings.id is None:
        return np.arange(len(labels)), f"row by row, in which they agree on {quote_names(dict(pairs))}"
    _require_same_ids(predictions, prediction_ids, labels, label_ids)
    id_headers = dict.fromkeys(column for pair in pairs for column in pair)
    return label_ids.get_indexer(prediction_ids), f"joined by {quote_names(id_headers)}"


def _may_start_with_header(table: Table) -> bool:
    """Tell whether a table's first row of values may be a header: the columns' numbers, or a word on its own."""
    if table.has_header or table.path.suffix.lower() in (".npy", ".pt", ".pth"):
        return False
    first_row = [as_name(cell) for cell in table.cells.iloc[0]]
    if len(first_row) > 1:
        return any(first_row == [str(start + place) for place in range(len(first_row))] for start in (0, 1))
    (first_cell,) = first_row
    if is_integer(first_cell):
        return first_cell == "0"
    # It is a word that no other row has.
    return not table.is_numeric(table.columns[0]) and (table.cells.iloc[:, 0] == first_cell).sum() == 1


def _first_row_as_header(table: Table) -> Table:
    header = [as_name(cell) for cell in table.cells.iloc[0]]
    if header == ["0"]:  # pandas writes that for no name. It does not mean the class 0.
        header = [UNNAMED_COLUMN]
    return replace(table, cells=table.cells.iloc[1:].set_axis(header, axis=1), has_header=True)


def _require_same_ids(predictions: Table, prediction_ids: pd.Index, labels: Table, label_ids: pd.Index) -> None:
    """Refuse an id that a table repeats, or that only one of the tables has."""
    remedy = "; score.id= chooses other ids, and score.by_row=true matches the files row by row"
    sides = [(predictions, prediction_ids), (labels, label_ids)]
    for table, ids in sides:
        if len(repeats := np.flatnonzero(ids.duplicated())):
            raise UserError(f"{table.row(repeats[0])} repeats the id {ids[repeats[0]]!r}{remedy}")
    for (table, ids), (other_table, other_ids) in (sides, sides[::-1]):
        if len(unmatched := np.flatnonzero(~ids.isin(other_ids))):
            row = unmatched[0]
            raise UserError(
                f"the ids do not match: {table.row(row)} has {ids[row]!r}, which {other_table.path} has not "
                f"({len(unmatched):,} such in all){remedy}"
            )


def _possible_id_columns(table: Table, taken: Collection[str]) -> dict[str, str]:
    """Return the columns that are not `taken` and have no fractions, by their header's key."""
    return {
        header_key(column): column
        for column in table.columns
        if column not in taken and not table.has_fractions(column)
    }


def _id_columns(
    predictions: Table,
    labels: Table,
    prediction_columns: dict[str, str],
    label_columns: dict[str, str],
    chosen: str | None,
) -> _Pairs:
    """Return the pairs of columns to join by, out of each table's `_possible_id_columns`. There may be none.

    The best evidence counts: the column `chosen` with `score.id`; a shared header such as `id`; the same unique values
    under any headers; any other shared header. A row's number proves the least.
    """
    if chosen is not None:
        return [(predictions.named(chosen, "score.id"), labels.named(chosen, "score.id"))]
    if not (predictions.has_header and labels.has_header):  # Then only the same names, such as files', prove a pair.
        names = [
            _unique_columns(table, {key: column for key, column in columns.items() if not table.is_numeric(column)})
            for table, columns in ((predictions, prediction_columns), (labels, label_columns))
        ]
        return _agreeing_pairs(predictions, labels, _with_same_values(*names))
    shared = {
        name: (column, label_columns[name]) for name, column in prediction_columns.items() if name in label_columns
    }
    if named_as_ids := [pair for name, pair in shared.items() if name in ID_HEADERS]:
        return named_as_ids if len(named_as_ids) == 1 else _agreeing_pairs(predictions, labels, named_as_ids)

    unique_in_predictions = _unique_columns(predictions, prediction_columns)
    unique_in_labels = _unique_columns(labels, label_columns)
    if same_values := _with_same_values(unique_in_predictions, unique_in_labels):
        return _agreeing_pairs(predictions, labels, same_values)
    both_have_unique = bool(unique_in_predictions and unique_in_labels)
    same_header = [pair for name, pair in shared.items() if name not in ROW_NUMBER_HEADERS]
    if same_header and (not both_have_unique or _row_ids(predictions, [column for column, _ in same_header]).is_unique):
        return same_header
    if both_have_unique:  # The first of each look like ids, so the user must be told that they do not match.
        return [(next(iter(unique_in_predictions)), next(iter(unique_in_labels)))]
    return [pair for name, pair in shared.items() if name in ROW_NUMBER_HEADERS][:1]


def _unique_columns(table: Table, columns: dict[str, str]) -> dict[str, set[str]]:
    """Return the values of each of the `columns` (by key) that has no two alike, but for the rows' numbers."""
    candidates = [
        column for name, column in columns.items() if name not in ROW_NUMBER_HEADERS or not table.is_numeric(column)
    ]
    return {column: table.spellings(column) for column in candidates if table.cells[column].is_unique}


def _with_same_values(in_predictions: dict[str, set[str]], in_labels: dict[str, set[str]]) -> _Pairs:
    """Return the pairs of the two tables' `_unique_columns` that hold the same values."""
    return [
        (prediction_column, label_column)
        for prediction_column, values in in_predictions.items()
        for label_column, label_values in in_labels.items()
        if values == label_values
    ]


def _agreeing_pairs(predictions: Table, labels: Table, pairs: _Pairs) -> _Pairs:
    """Return one pair that matches the rows on its own or, if none does, all the pairs, to be used together.

    Refuse pairs that match the rows in different ways.
    """
    pair_by_order = {}
    for pair in pairs:
        prediction_ids = _row_ids(predictions, [pair[0]])
        label_ids = _row_ids(labels, [pair[1]])
        if prediction_ids.is_unique and label_ids.is_unique and prediction_ids.isin(label_ids).all():
            pair_by_order[label_ids.get_indexer(prediction_ids).tobytes()] = pair
    if len(pair_by_order) > 1:
        choices = " or ".join(format_override("score.id", pair[0]) for pair in pair_by_order.values())
        raise UserError(
            f"the columns {quote_names(dict(pairs))} match the rows in different ways: choose with {choices}"
        )
    return list(pair_by_order.values()) or pairs


def _row_ids(table: Table, columns: list[str]) -> pd.Index:
    """Return each row's id: its values in these columns, joined by commas."""
    names = [np.asarray(table.names(column, table.spellings(column))) for column in columns]
    return pd.Index(names[0] if len(names) == 1 else [", ".join(row) for row in zip(*names, strict=True)])
