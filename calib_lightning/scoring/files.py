"""CSV and its relatives, Parquet and NumPy's files, each as a table."""

import csv
import io
import math
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import ftfy
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from calib_lightning.base.errors import UserError, one_line
from calib_lightning.inputs import limits
from calib_lightning.scoring.table import Table, listed

_DELIMITERS = "\t;|, "  # The comma comes late, since it may be a decimal mark.
_ROWS_SEEN = 60
_NUMBER = re.compile(r"\s*[+-]?(\d+[.,]?\d*|\.\d+)(e[+-]?\d+)?\s*", re.IGNORECASE)


def read_table(path: Path, is_header: Callable[[str], bool]) -> Table:
    """`is_header` knows a column's name when it sees one, which tells the header from a title above it."""
    if not path.is_file():
        raise UserError(f"{path} is not a file")
    try:
        match path.suffix.lower():
            case ".npy" | ".npz":
                cells = _side_by_side(path, dict(_arrays(path)))
            case ".parquet" | ".pq":
                cells = _side_by_side(path, dict(_parquet(path)))
            case ".xlsx" | ".xls" | ".ods" | ".json" | ".jsonl" | ".pt" | ".pth" | ".pkl" | ".gz" | ".zip":
                raise UserError(f"{path} is not CSV, Parquet, .npz or .npy: save it as one of those")
            case _:
                cells = _delimited(path, is_header)
    except UserError:
        raise
    except (ValueError, OSError, EOFError, csv.Error, zipfile.BadZipFile, pa.ArrowException) as error:
        raise UserError(f"cannot read {path}: {one_line(error):.300}") from error
    if cells.empty:
        raise UserError(f"{path} has no rows")
    if len(twice := cells.columns[cells.columns.duplicated()]):
        raise UserError(f"{path} has more than one column named {listed(twice)}")
    return Table(path, cells)


def _check_size(path: Path, rows: int, values: int) -> None:
    if rows > limits.ROWS or values > limits.VALUES or values > limits.CLASSES * max(rows, 1):
        most = f"{limits.ROWS:,} rows, {limits.CLASSES:,} columns and {limits.VALUES:,} values"
        raise UserError(f"{path} has {rows:,} rows and {values:,} values, and the limits are {most}")


def _arrays(path: Path) -> Iterator[tuple[str, np.ndarray]]:
    """Pickled arrays are refused by NumPy. Sizes are checked before anything is unpacked."""
    if not zipfile.is_zipfile(path):
        array = np.load(path, mmap_mode="r")
        _check_size(path, len(np.atleast_1d(array)), array.size)
        yield from ((name, array[name]) for name in array.dtype.names) if array.dtype.names else [("column", array)]
        return
    with np.load(path) as archive:
        if (size := sum(entry.file_size for entry in archive.zip.infolist())) > 8 * limits.VALUES:
            raise UserError(f"{path} unpacks to {size:,} bytes, and the limit is {limits.VALUES:,} values of 8")
        yield from archive.items()


def _parquet(path: Path) -> Iterator[tuple[str, Any]]:
    metadata = pq.read_metadata(path)
    groups = (metadata.row_group(index) for index in range(metadata.num_row_groups))
    values = sum(group.column(index).num_values for group in groups for index in range(group.num_columns))
    _check_size(path, metadata.num_rows, values)
    table = pq.read_table(path)
    for name, column in zip(table.column_names, table.columns, strict=True):
        if hasattr(column.type, "value_field") and len(column):  # A list in each row.
            lengths = column.combine_chunks().value_lengths().fill_null(0).to_numpy()
            if len(odd := np.flatnonzero(lengths != lengths[0])):
                raise UserError(f"row {odd[0] + 1} of {path} has another number of values in {name!r} than the first")
            yield name, column.combine_chunks().flatten().to_numpy(zero_copy_only=False).reshape(len(column), -1)
        else:
            yield name, column.to_pandas()


def _side_by_side(path: Path, arrays: dict[str, Any]) -> pd.DataFrame:
    """An array `logits` [N, K] gives the columns `logits_0` and so on. Shorter ones are left out."""
    rows, parts = max((len(array) for array in arrays.values() if array.ndim), default=0), []
    for name, array in arrays.items():
        if array.ndim > 2:
            raise UserError(f"{path} holds an array of shape {list(array.shape)}: average it down to [rows, classes]")
        if array.ndim and len(array) == rows:
            width = math.prod(array.shape[1:])
            _check_size(path, rows, rows * width)
            array = array.astype(str) if array.dtype.kind == "S" else array
            parts.append(pd.DataFrame(array).set_axis([name] if width == 1 else _numbered(name, width), axis=1))
    return pd.concat(parts, axis=1).set_axis(range(1, rows + 1))


def _numbered(name: str, count: int) -> list[str]:
    return [f"{name}_{place}" for place in range(count)]


@dataclass(frozen=True)
class _Layout:
    delimiter: str
    header: list[str]
    skip: int  # The rows above the first of data.


def _delimited(path: Path, is_header: Callable[[str], bool]) -> pd.DataFrame:
    if (size := path.stat().st_size) > limits.TEXT_BYTES:
        raise UserError(f"{path} has {size:,} bytes, and the limit for text is {limits.TEXT_BYTES:,}: use Parquet")
    content = ftfy.guess_bytes(path.read_bytes())[0].encode()
    if b"\0" in content[:1000]:
        raise UserError(f"{path} is not text, and is not named .parquet, .npz or .npy")
    text = io.TextIOWrapper(io.BytesIO(content), "utf-8-sig")
    if (layout := _layout(list(islice(text, _ROWS_SEEN)), is_header)) is None:
        return pd.DataFrame()
    _check_size(path, rows := content.count(b"\n") - layout.skip, rows * len(layout.header))
    text.seek(0)
    # One column more than the header has, so that a row with a stray delimiter shows there and shifts nothing.
    width, options = len(layout.header), {"skip_blank_lines": False, "keep_default_na": False, "na_values": [""]}
    options |= {"skipinitialspace": True, "low_memory": False, "dtype_backend": "numpy_nullable"}
    if layout.delimiter != "," and re.search(rb"\d,\d", content[:100_000]):
        options["decimal"] = ","  # Only for speed: a table reads both marks in cells that are still text.
    cells = pd.read_csv(text, sep=layout.delimiter, names=range(width + 1), skiprows=layout.skip, **options)
    if not isinstance(cells.index, pd.RangeIndex):
        raise UserError(f"row {layout.skip + 1} of {path} has more cells than the header's {width}")
    cells = cells.set_axis(cells.index + layout.skip + 1).dropna(how="all")
    if len(long := cells.pop(width).dropna()):
        raise UserError(f"row {long.index[0]} of {path} has more cells than the header's {width}")
    unused = [place for place, name in enumerate(layout.header) if not name and cells[place].isna().all()]
    return cells.drop(columns=unused).rename(columns=dict(enumerate(layout.header)))


def _layout(lines: list[str], is_header: Callable[[str], bool]) -> _Layout | None:
    """None if the lines are blank."""
    for delimiter in _DELIMITERS:
        rows = _filled_rows(lines, delimiter)
        widths = Counter(map(len, rows.values()))
        width = max(widths, key=lambda each: (widths[each], each), default=0)
        if width < 2 or (delimiter == " " and not _all_numbers(rows[max(rows)])):
            continue
        full = [place for place, row in rows.items() if len(row) >= width]
        start = next((place for place in full if any(map(is_header, rows[place]))), full[0])
        # pandas names the columns of an array 0, 1, 2 and so on.
        if not _all_numbers(rows[start]) or rows[start] == [str(place) for place in range(width)]:
            return _Layout(delimiter, rows[start], start + 1)
        if start == min(rows):  # Else this would be one column of decimal commas, under its header.
            return _Layout(delimiter, _numbered("column", width), start)

    rows = _filled_rows(lines, "\t")
    numbers = [place for place, row in rows.items() if _all_numbers(row)]
    above = [place for place, row in rows.items() if is_header(row[0]) or place < min(numbers, default=0)]
    if above:
        return _Layout("\t", rows[above[-1]][:1], above[-1] + 1)
    return _Layout("\t", ["column"], min(rows)) if rows else None


def _filled_rows(lines: list[str], delimiter: str) -> dict[int, list[str]]:
    """By place, each without its trailing empty cells."""
    rows = {}
    for place, row in enumerate(csv.reader(lines, delimiter=delimiter, skipinitialspace=True)):
        if filled := [index for index, cell in enumerate(row) if cell.strip()]:
            rows[place] = [cell.strip() for cell in row[: filled[-1] + 1]]
    return rows


def _all_numbers(row: list[str]) -> bool:
    return all(map(_NUMBER.fullmatch, row))
