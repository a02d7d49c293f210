"""Each format that a table comes in."""

import csv
import gzip
import io
import pickle
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from python_calamine import CalamineError

from calib_lightning.base import UserError, as_typed, limits, listed, one_line, release_memory
from calib_lightning.tables.headers import TRUTH, UNNAMED, ReadOptions, has_role
from calib_lightning.tables.table import Table
from calib_lightning.tables.text import read_text

_UNREADABLE = (
    ValueError,
    OSError,
    EOFError,
    csv.Error,
    zipfile.BadZipFile,
    zlib.error,
    pa.ArrowException,
    CalamineError,
)
_COLUMNS_AT_ONCE = 100  # Each takes buffers of its own while it is read.
_Arrays = Iterator[tuple[str, Any]]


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


def is_table_name(name: str) -> bool:
    suffixes = ".csv", ".tsv", ".txt", ".xlsx", ".xlsm", ".xls", ".ods", ".parquet", ".pq", ".json", ".jsonl", ".ndjson"
    return name.lower().removesuffix(".gz").endswith(suffixes)


def read_table(path: Path, options: ReadOptions, rows: int | None = None) -> Table:
    """`rows` is how many there should be, which tells them from the members in an array with three axes."""
    if not path.is_file():
        raise UserError(f"{path} is not a file")
    try:
        table = _read(path, options, rows)
    except UserError:
        raise
    except _UNREADABLE as error:
        raise UserError(f"cannot read {path}: {one_line(error):.300}") from error
    release_memory()
    if table.cells.empty:
        raise UserError(f"{path} has no rows")
    if len(twice := table.cells.columns[table.cells.columns.duplicated()]):
        raise UserError(f"{path} has more than one column named {listed(twice)}")
    return replace(table, group=options.group)


def _read(path: Path, options: ReadOptions, rows: int | None) -> Table:
    name = path.name.lower()
    match Path(name.removesuffix(".gz")).suffix:
        case ".npy" | ".npz":
            arrays = _numpy(path)
        case ".pt" | ".pth":
            arrays = _torch(path)
        case ".parquet" | ".pq":
            arrays = _parquet(path)
        case ".json" | ".jsonl" | ".ndjson" as suffix:
            arrays = _json(path, suffix != ".json")
        case ".xlsx" | ".xlsm" | ".xls" | ".ods":
            return read_text(path, io.BytesIO(_sheet(path, options).encode()), replace(options, encoding=None))
        case ".pkl" | ".pickle" | ".zip":
            raise UserError(f"{path} is a pickle or an archive: give a CSV, Excel, Parquet, JSON, NumPy or torch file")
        case _:
            with gzip.open(path) if name.endswith(".gz") else path.open("rb") as file:
                return read_text(path, file, options)  # type: ignore[arg-type]
    return side_by_side(path, dict(arrays), rows, options.member_axis)


def _check_bytes(path: Path, most: int) -> None:
    """Before anything is unpacked."""
    size = path.stat().st_size
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            size = sum(entry.file_size for entry in archive.infolist())
    if size > most:
        raise UserError(f"{path} unpacks to {size:,} bytes, and the limit is {most:,}")


def _numpy(path: Path) -> _Arrays:
    """Pickled arrays are refused by NumPy."""
    if zipfile.is_zipfile(path):
        _check_bytes(path, 8 * limits.VALUES)
        with np.load(path) as archive:
            yield from archive.items()
        return
    array = np.load(path, mmap_mode="r")
    yield from ((name, array[name]) for name in array.dtype.names) if array.dtype.names else [(UNNAMED, array)]


def _torch(path: Path) -> _Arrays:
    """A tensor, or a dict of tensors and lists."""
    import torch  # Only now: it takes seconds.

    _check_bytes(path, 8 * limits.VALUES)
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, LookupError) as error:
        raise UserError(f"cannot read {path}: it is damaged, or holds more than tensors and plain values") from error
    for name, value in content.items() if isinstance(content, Mapping) else [(UNNAMED, content)]:
        if isinstance(value, torch.Tensor):
            yield str(name), (value.float() if value.dtype == torch.bfloat16 else value).detach().numpy()
        elif isinstance(value, list | tuple) and all(isinstance(each, str | int | float) for each in value):
            yield str(name), np.array(value)
        elif name == UNNAMED:
            raise UserError(f"{path} must hold one tensor, or a dict of them by name, such as logits and labels")


def _parquet(path: Path) -> _Arrays:
    metadata = pq.read_metadata(path)
    groups = (metadata.row_group(index) for index in range(metadata.num_row_groups))
    values = sum(group.column(index).num_values for group in groups for index in range(group.num_columns))
    limits.check_table(path, metadata.num_rows, values)
    with pq.ParquetFile(path) as file:
        names = file.schema_arrow.names
        if len(set(names)) < len(names):
            raise UserError(f"{path} has two columns of one name")
        for start in range(0, len(names), _COLUMNS_AT_ONCE):
            yield from _arrow(path, file.read(names[start : start + _COLUMNS_AT_ONCE], use_threads=False))


def _json(path: Path, lines: bool) -> _Arrays:
    _check_bytes(path, limits.TEXT_BYTES)
    arguments = {"dtype": False, "convert_axes": False, "precise_float": True}
    cells = pd.read_json(path, lines=lines, encoding="utf-8-sig", **arguments)
    return _arrow(path, pa.Table.from_pandas(cells, preserve_index=False))


def _arrow(path: Path, table: pa.Table) -> _Arrays:
    """A column of lists becomes an array, and one of dicts a column for each key."""
    table = table.flatten()
    for name, column in zip(table.column_names, table.columns, strict=True):
        values, shape = column.combine_chunks(), [len(column)]
        while hasattr(values.type, "value_field") and len(values):
            lengths = values.value_lengths().fill_null(0).to_numpy()
            if len(odd := np.flatnonzero(lengths != lengths[0])):
                row = odd[0] * len(column) // len(lengths) + 1
                raise UserError(f"row {row} of {path} has another number of values in {name!r} than the first")
            values, shape = values.flatten(), [*shape, lengths[0]]
        yield name, values.to_numpy(zero_copy_only=False).reshape(shape) if len(shape) > 1 else column.to_pandas()


def _sheet(path: Path, options: ReadOptions) -> str:
    """As text, so that titles and blank rows are passed over as in any other."""
    _check_bytes(path, limits.TEXT_BYTES)
    sheets = pd.read_excel(path, None, header=None, dtype=object, keep_default_na=False, engine="calamine")
    name, filled = options.sheet, {title: cells for title, cells in sheets.items() if not cells.empty}
    if len(filled) > 1 and name not in filled:
        choices = " or ".join(as_typed(f"{options.group}.sheet", title) for title in filled)
        raise UserError(f"{path} has {len(filled)} sheets: choose with {choices}")
    cells = filled[name] if name in filled else next(iter(filled.values()), pd.DataFrame())
    return cells.to_csv(sep="\t", header=False, index=False)
