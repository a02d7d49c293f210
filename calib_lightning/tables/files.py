"""Reading a table from a file in any usual format: text, workbooks, Parquet, JSON, NumPy or torch."""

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

from calib_lightning.base import UserError, error_in_one_line, format_override, limits, quote_names, release_memory
from calib_lightning.tables.headers import TRUTH_HEADERS, UNNAMED_COLUMN, ReadOptions, has_role
from calib_lightning.tables.table import Table
from calib_lightning.tables.text import read_delimited_text

_READ_ERRORS = (
    ValueError,
    OSError,
    EOFError,
    csv.Error,
    zipfile.BadZipFile,
    zlib.error,
    pa.ArrowException,
    CalamineError,
)
_COLUMNS_AT_ONCE = 100  # Of a Parquet file. Each takes buffers of its own while it is read.
_Arrays = Iterator[tuple[str, Any]]  # A file's arrays or columns, each with its name.


def is_table_name(name: str) -> bool:
    """Tell whether a file's name ends as that of a text table, a workbook, or a Parquet or JSON file does."""
    suffixes = ".csv", ".tsv", ".txt", ".xlsx", ".xlsm", ".xls", ".ods", ".parquet", ".pq", ".json", ".jsonl", ".ndjson"
    return name.lower().removesuffix(".gz").endswith(suffixes)


def read_table(path: Path, options: ReadOptions, rows: int | None = None) -> Table:
    """Read a table in the format that its name shows. Refuse one with no rows, or with two columns of one name.

    `rows` is how many there should be, which tells them from the members in an array with three axes.
    """
    if not path.is_file():
        raise UserError(f"{path} is not a file")
    try:
        table = _read_by_suffix(path, options, rows)
    except UserError:
        raise
    except _READ_ERRORS as error:
        raise UserError(f"cannot read {path}: {error_in_one_line(error):.300}") from error
    release_memory()
    if table.cells.empty:
        raise UserError(f"{path} has no rows")
    if len(repeated := table.cells.columns[table.cells.columns.duplicated()]):
        raise UserError(f"{path} has more than one column named {quote_names(repeated)}")
    return replace(table, group=options.group)


def _read_by_suffix(path: Path, options: ReadOptions, rows: int | None) -> Table:
    name = path.name.lower()
    match Path(name.removesuffix(".gz")).suffix:
        case ".npy" | ".npz":
            arrays = _numpy_arrays(path)
        case ".pt" | ".pth":
            arrays = _torch_arrays(path)
        case ".parquet" | ".pq":
            arrays = _parquet_arrays(path)
        case ".json" | ".jsonl" | ".ndjson" as suffix:
            arrays = _json_arrays(path, suffix != ".json")
        case ".xlsx" | ".xlsm" | ".xls" | ".ods":
            return read_delimited_text(
                path, io.BytesIO(_sheet_as_text(path, options).encode()), replace(options, encoding=None)
            )
        case ".pkl" | ".pickle" | ".zip":
            raise UserError(f"{path} is a pickle or an archive: give a CSV, Excel, Parquet, JSON, NumPy or torch file")
        case _:
            with gzip.open(path) if name.endswith(".gz") else path.open("rb") as file:
                return read_delimited_text(path, file, options)  # type: ignore[arg-type]
    return _table_of_arrays(path, dict(arrays), rows, options.member_axis)


def _check_unpacked_size(path: Path, most: int) -> None:
    """Refuse a file that would unpack to more than `most` bytes, before anything is unpacked."""
    size = path.stat().st_size
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            size = sum(entry.file_size for entry in archive.infolist())
    if size > most:
        raise UserError(f"{path} unpacks to {size:,} bytes, and the limit is {most:,}")


def _numpy_arrays(path: Path) -> _Arrays:
    """Yield the arrays of an .npz file, or the array of an .npy file or its fields. NumPy refuses pickled ones."""
    if zipfile.is_zipfile(path):
        _check_unpacked_size(path, 8 * limits.VALUES)
        with np.load(path) as archive:
            yield from archive.items()
        return
    array = np.load(path, mmap_mode="r")
    if array.dtype.names:
        yield from ((name, array[name]) for name in array.dtype.names)
    else:
        yield UNNAMED_COLUMN, array


def _torch_arrays(path: Path) -> _Arrays:
    """Yield the arrays of a torch file, which holds a tensor, or a dict of tensors and lists."""
    import torch  # Only now: it takes seconds.

    _check_unpacked_size(path, 8 * limits.VALUES)
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, LookupError) as error:
        raise UserError(f"cannot read {path}: it is damaged, or holds more than tensors and plain values") from error
    if not isinstance(content, Mapping):
        content = {UNNAMED_COLUMN: content}
    for name, value in content.items():
        if isinstance(value, torch.Tensor):
            yield str(name), (value.float() if value.dtype == torch.bfloat16 else value).detach().numpy()
        elif isinstance(value, list | tuple) and all(isinstance(item, str | int | float) for item in value):
            yield str(name), np.array(value)
        elif name == UNNAMED_COLUMN:
            raise UserError(f"{path} must hold one tensor, or a dict of them by name, such as logits and labels")


def _parquet_arrays(path: Path) -> _Arrays:
    """Yield the columns of a Parquet file, once its metadata has shown that it is within the limits."""
    metadata = pq.read_metadata(path)
    groups = (metadata.row_group(index) for index in range(metadata.num_row_groups))
    value_count = sum(group.column(index).num_values for group in groups for index in range(group.num_columns))
    limits.check_table(path, metadata.num_rows, value_count)
    with pq.ParquetFile(path) as file:
        names = file.schema_arrow.names
        if len(set(names)) < len(names):
            raise UserError(f"{path} has two columns of one name")
        for start in range(0, len(names), _COLUMNS_AT_ONCE):
            yield from _arrow_arrays(path, file.read(names[start : start + _COLUMNS_AT_ONCE], use_threads=False))


def _json_arrays(path: Path, lines: bool) -> _Arrays:
    """Yield the columns of a JSON file, which has a row on each line if `lines` is true."""
    _check_unpacked_size(path, limits.TEXT_BYTES)
    arguments = {"dtype": False, "convert_axes": False, "precise_float": True}
    cells = pd.read_json(path, lines=lines, encoding="utf-8-sig", **arguments)
    return _arrow_arrays(path, pa.Table.from_pandas(cells, preserve_index=False))


def _arrow_arrays(path: Path, table: pa.Table) -> _Arrays:
    """Yield the columns of an Arrow table. One of lists becomes an array, and one of dicts a column for each key."""
    table = table.flatten()
    for name, column in zip(table.column_names, table.columns, strict=True):
        values = column.combine_chunks()
        shape = [len(column)]
        while hasattr(values.type, "value_field") and len(values):  # Each level of lists adds an axis.
            lengths = values.value_lengths().fill_null(0).to_numpy()
            if len(ragged := np.flatnonzero(lengths != lengths[0])):
                row = ragged[0] * len(column) // len(lengths) + 1
                raise UserError(f"row {row} of {path} has another number of values in {name!r} than the first")
            values = values.flatten()
            shape.append(lengths[0])
        yield name, values.to_numpy(zero_copy_only=False).reshape(shape) if len(shape) > 1 else column.to_pandas()


def _sheet_as_text(path: Path, options: ReadOptions) -> str:
    """Return a workbook's sheet as tab-separated text, so that titles and blank rows are passed over as in any."""
    _check_unpacked_size(path, limits.TEXT_BYTES)
    sheets = pd.read_excel(path, None, header=None, dtype=object, keep_default_na=False, engine="calamine")
    filled = {title: cells for title, cells in sheets.items() if not cells.empty}
    if options.sheet in filled:
        cells = filled[options.sheet]
    elif len(filled) == 1:
        (cells,) = filled.values()
    elif not filled:
        cells = pd.DataFrame()
    else:
        choices = " or ".join(format_override(f"{options.group}.sheet", title) for title in filled)
        raise UserError(f"{path} has {len(filled)} sheets: choose with {choices}")
    return cells.to_csv(sep="\t", header=False, index=False)


def _table_of_arrays(path: Path, arrays: dict[str, Any], rows: int | None, member_axis: int | None) -> Table:
    """Make a table of named arrays. One with three axes has values for each member of an ensemble."""
    arrays = {name: array for name, array in arrays.items() if array.ndim}
    if not arrays:
        return Table(path, pd.DataFrame())
    label_lengths = [len(array) for name, array in arrays.items() if array.ndim < 3 and has_role(name, TRUTH_HEADERS)]
    if label_lengths:
        rows = label_lengths[0]
    stacks = {name: _members_first(path, array, rows, member_axis) for name, array in arrays.items() if array.ndim > 2}
    member_counts = {len(stack) for stack in stacks.values()}
    if len(member_counts) > 1:
        raise UserError(f"the arrays in {path} have different numbers of members: {sorted(member_counts)}")
    members = [
        _side_by_side(path, arrays | {name: stack[member] for name, stack in stacks.items()}, label_lengths)
        for member in range(max(member_counts, default=1))
    ]
    return Table(path, members[0], has_header=list(arrays) != [UNNAMED_COLUMN], members=members if stacks else ())


def _members_first(path: Path, array: np.ndarray, rows: int | None, axis: int | None) -> np.ndarray:
    """Return the array as [members, rows, classes]. If the members' `axis` is not given, `rows` must show it."""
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


def _side_by_side(path: Path, arrays: dict[str, Any], label_lengths: list[int]) -> pd.DataFrame:
    """Put arrays side by side, so that `logits` [N, K] gives the columns `logits_0` and so on.

    Those of another length are left out. `label_lengths` are the lengths of those that are named as labels.
    """
    rows = max(len(array) for array in arrays.values())
    if label_lengths and any(array.ndim == 2 and len(array) == label_lengths[0] for array in arrays.values()):
        rows = label_lengths[0]  # A list of the classes' names may be longer.
    frames = []
    for name, array in arrays.items():
        if len(array) == rows:
            limits.check_table(path, rows, array.size)
            if array.dtype.kind == "S":
                array = array.astype(str)
            headers = [name] if array.size == rows else [f"{name}_{place}" for place in range(array.shape[1])]
            frames.append(pd.DataFrame(array, copy=False).set_axis(headers, axis=1))
    return pd.concat(frames, axis=1).set_axis(range(1, rows + 1))
