"""Delimited text as people and spreadsheets save it, as a table."""

import csv
import io
import re
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO

import ftfy
import pandas as pd

from calib_lightning.base import UserError, limits, log
from calib_lightning.tables.headers import UNNAMED, ReadOptions
from calib_lightning.tables.table import Table

_DELIMITERS = "\t;|, "  # The comma comes late, since it may be a decimal mark.
_ROWS_SEEN, _BLOCK, _CELLS_AT_ONCE = 60, 2**20, 2**21
_NUMBER = re.compile(r"\s*[+-]?(\d+[.,]?\d*|\.\d+)(e[+-]?\d+)?\s*", re.IGNORECASE)
_FRACTION = re.compile(r"[+-]?\d*[.,]\d*[1-9]\d*(e[+-]?\d+)?%?", re.IGNORECASE)


@dataclass(frozen=True)
class _Layout:
    delimiter: str
    header: list[str] | None
    width: int
    skip: int  # The rows above the first of data.


def read_text(path: Path, file: IO[bytes], options: ReadOptions) -> Table:
    guessed, lines = _survey(path, file)
    if not (encoding := options.encoding or guessed).startswith("utf") and not options.encoding:
        log.warning(
            "%s is not UTF-8, and is read in the encoding %s. If words come out wrong, set %s.encoding",
            *(path, encoding.removeprefix("sloppy-"), options.group),
        )
    text = io.TextIOWrapper(file, "utf-8-sig" if encoding == "utf-8" else encoding)
    text.seek(0)
    if "\0" in text.read(1000):
        raise UserError(f"{path} is not text, and its name does not end as another format's does, such as in .npy")
    text.seek(0)
    csv.field_size_limit(2**31 - 1)  # Under the wrong delimiter, a line of 50,000 numbers is one field.
    if (layout := _layout(first := list(islice(text, _ROWS_SEEN)), options)) is None:
        return Table(path, pd.DataFrame())
    limits.check_table(path, lines - layout.skip, (lines - layout.skip) * layout.width)
    text.seek(0)
    # Only for speed: a table reads both marks in cells that are still text.
    decimal = "," if layout.delimiter != "," and re.search(r"\d,\d", first[-1]) else "."
    cells = _cells(path, text, layout, decimal, options.as_text)
    header = layout.header or [f"{UNNAMED}_{place}" if layout.width > 1 else UNNAMED for place in range(layout.width)]
    unused = [place for place, name in enumerate(header) if not name and cells[place].isna().all()]
    header = [
        name or (f"unnamed_{place}" if place and not any(header[place:]) else "") for place, name in enumerate(header)
    ]
    return Table(path, cells.drop(columns=unused).rename(columns=dict(enumerate(header))), bool(layout.header))


def _survey(path: Path, file: IO[bytes]) -> tuple[str, int]:
    """The encoding and the number of lines, from one pass that keeps only what is not ASCII."""
    telling, lines = [], 0
    while block := file.read(_BLOCK):
        if file.tell() > limits.TEXT_BYTES:
            raise UserError(f"{path} has more than the limit of {limits.TEXT_BYTES:,} bytes of text: use Parquet")
        telling += [] if block.isascii() else [block]
        lines += block.count(b"\n")
    return ftfy.guess_bytes(b"".join(telling))[1], lines


def _cells(path: Path, text: IO[str], layout: _Layout, decimal: str, as_text: bool) -> pd.DataFrame:
    width, arguments = layout.width, {"skip_blank_lines": False, "keep_default_na": False, "na_values": [""]}
    arguments |= {"skipinitialspace": True, "dtype_backend": "numpy_nullable", "decimal": decimal, "low_memory": False}
    arguments |= {"dtype": "string"} if as_text else {}
    # One column more than the header has, so that a row with a stray delimiter shows there and shifts nothing.
    arguments |= {"names": range(width + 1), "skiprows": layout.skip, "chunksize": _CELLS_AT_ONCE // width}
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # About joining columns that are empty.
        cells = pd.concat(pd.read_csv(text, sep=layout.delimiter, **arguments))
    if not isinstance(cells.index, pd.RangeIndex):
        raise UserError(f"row {layout.skip + 1} of {path} has more cells than the header's {width}")
    cells.index += layout.skip + 1
    if len(long := cells.pop(width).dropna()):
        raise UserError(f"row {long.index[0]} of {path} has more cells than the header's {width}")
    return cells.dropna(how="all") if cells[0].hasnans else cells


def _layout(lines: list[str], options: ReadOptions) -> _Layout | None:
    """None if the lines are blank."""
    present = [each for each in _DELIMITERS if any(each in line for line in lines)]
    for delimiter in sorted(present, key=lambda each: not _shows_a_header(lines, each, options)):
        rows, records = (
            _filled_rows(lines, delimiter),
            list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True)),
        )
        widths = Counter(map(len, rows.values()))
        width = max(widths, key=lambda each: (widths[each], each), default=0)
        first = next(iter(rows.values()), [])
        if (
            len(first) > width
            and all(len(records[place]) == len(first) for place in rows)
            and options.is_header(first[0])
        ):
            width = len(first)  # Its last column is mostly blank.
        if width < 2 or (delimiter == " " and not (_all_numbers(last := rows[max(rows)]) or options.is_data(last[0]))):
            continue
        full = [place for place, row in rows.items() if len(row) >= width]
        headers = (place for place in full if not any(map(_FRACTION.fullmatch, rows[place])))
        start = next((place for place in headers if any(map(options.is_header, rows[place]))), full[0])
        # pandas names the columns of an array 0, 1, 2 and so on.
        is_pandas = rows[start] == [str(place) for place in range(width)] and options.header is None
        if any(map(options.is_data, rows[start])):
            return _Layout(delimiter, None, width, start)
        if not _all_numbers(rows[start]) or is_pandas or (options.header and start == min(rows)):
            # A header may end in empty cells, over columns that are filled further down.
            header = rows[start] + [""] * (len(records[start]) - len(rows[start]))
            return _Layout(delimiter, header, len(header), start + 1)
        if start == min(rows):  # Else this would be one column of decimal commas, under its header.
            return _Layout(delimiter, None, width, start)
    return _one_column(_filled_rows(lines, "\t"), options.is_header, bool(options.header))


def _shows_a_header(lines: list[str], delimiter: str, options: ReadOptions) -> bool:
    """Tells the delimiter from one within cells, such as the bar in the label `cat|dog`."""
    cells = next(csv.reader(lines[:1], delimiter=delimiter, skipinitialspace=True))
    return delimiter != " " and sum(map(options.is_header, cells)) > 1


def _one_column(rows: dict[int, list[str]], is_header: Callable[[str], bool], has_header: bool) -> _Layout | None:
    if not rows:
        return None
    numbers = [place for place, row in rows.items() if _all_numbers(row)]
    titles = range(min(numbers)) if 2 * len(numbers) >= len(rows) else ()
    above = [place for place in list(rows)[:5] if is_header(rows[place][0])][:1] or [p for p in rows if p in titles]
    if above := above or [min(rows)] * has_header:
        header = rows[above[-1]][:1]
        return _Layout("\t", None if header == ["0"] else header, 1, above[-1] + 1)  # That is pandas' for no name.
    return _Layout("\t", None, 1, min(rows))


def _filled_rows(lines: list[str], delimiter: str) -> dict[int, list[str]]:
    """By place, each without its trailing empty cells."""
    rows = {}
    for place, row in enumerate(csv.reader(lines, delimiter=delimiter, skipinitialspace=True)):
        if filled := [index for index, cell in enumerate(row) if cell.strip()]:
            rows[place] = [cell.strip() for cell in row[: filled[-1] + 1]]
    return rows


def _all_numbers(row: list[str]) -> bool:
    return all(map(_NUMBER.fullmatch, row))
