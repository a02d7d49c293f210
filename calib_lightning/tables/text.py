"""Reading delimited text as people and spreadsheets save it: any encoding and delimiter, under any title."""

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
from calib_lightning.tables.headers import UNNAMED_COLUMN, ReadOptions
from calib_lightning.tables.table import Table

_DELIMITERS = "\t;|, "  # The comma comes late, since it may be a decimal mark.
_LAYOUT_LINES = 60  # The first lines of a file, from which its layout is told.
_BLOCK_BYTES = 2**20
_CELLS_AT_ONCE = 2**21  # In one chunk that pandas parses.
_NUMBER = re.compile(r"\s*[+-]?(\d+[.,]?\d*|\.\d+)(e[+-]?\d+)?\s*", re.IGNORECASE)
_FRACTION = re.compile(r"[+-]?\d*[.,]\d*[1-9]\d*(e[+-]?\d+)?%?", re.IGNORECASE)


@dataclass(frozen=True)
class _Layout:
    """Where the table is in a text file, and how its cells are separated."""

    delimiter: str
    header: list[str] | None
    width: int
    skip: int  # The rows above the first of data.


def read_delimited_text(path: Path, file: IO[bytes], options: ReadOptions) -> Table:
    """Read a table from an open `file`, finding its encoding, delimiter and header. `path` names it in messages."""
    guessed_encoding, line_count = _encoding_and_line_count(path, file)
    encoding = options.encoding or guessed_encoding
    if not options.encoding and not encoding.startswith("utf"):
        log.warning(
            "%s is not UTF-8, and is read in the encoding %s. If words come out wrong, set %s.encoding",
            path,
            encoding.removeprefix("sloppy-"),
            options.group,
        )
    text = io.TextIOWrapper(file, "utf-8-sig" if encoding == "utf-8" else encoding)
    text.seek(0)
    if "\0" in text.read(1000):
        raise UserError(f"{path} is not text, and its name does not end as another format's does, such as in .npy")

    text.seek(0)
    csv.field_size_limit(2**31 - 1)  # Under the wrong delimiter, a line of 50,000 numbers is one field.
    first_lines = list(islice(text, _LAYOUT_LINES))
    layout = _find_layout(first_lines, options)
    if layout is None:
        return Table(path, pd.DataFrame())
    row_count = line_count - layout.skip
    limits.check_table(path, row_count, row_count * layout.width)

    text.seek(0)
    # Only for speed: a table reads both marks in cells that are still text.
    decimal = "," if layout.delimiter != "," and re.search(r"\d,\d", first_lines[-1]) else "."
    cells = _read_cells(path, text, layout, decimal, options.as_text)
    return Table(path, _name_columns(cells, layout), has_header=bool(layout.header))


def _name_columns(cells: pd.DataFrame, layout: _Layout) -> pd.DataFrame:
    """Give numbered columns their headers, and drop those that have neither a header nor a value."""
    header = layout.header or [
        f"{UNNAMED_COLUMN}_{place}" if layout.width > 1 else UNNAMED_COLUMN for place in range(layout.width)
    ]
    unused = [place for place, name in enumerate(header) if not name and cells[place].isna().all()]
    # Blank headers at the end of the row get names. An earlier one stays blank, as pandas writes it over its index.
    names = {
        place: f"unnamed_{place}" if place and not name and not any(header[place:]) else name
        for place, name in enumerate(header)
    }
    return cells.drop(columns=unused).rename(columns=names)


def _encoding_and_line_count(path: Path, file: IO[bytes]) -> tuple[str, int]:
    """Guess the encoding and count the lines, in one pass that keeps only the blocks that are not ASCII."""
    non_ascii_blocks = []
    line_count = 0
    while block := file.read(_BLOCK_BYTES):
        if file.tell() > limits.TEXT_BYTES:
            raise UserError(f"{path} has more than the limit of {limits.TEXT_BYTES:,} bytes of text: use Parquet")
        if not block.isascii():
            non_ascii_blocks.append(block)
        line_count += block.count(b"\n")
    _, encoding = ftfy.guess_bytes(b"".join(non_ascii_blocks))
    return encoding, line_count


def _read_cells(path: Path, text: IO[str], layout: _Layout, decimal: str, as_text: bool) -> pd.DataFrame:
    """Return the rows below the header that are not blank, indexed by their number in the file. Refuse long ones."""
    width = layout.width
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # About joining columns that are empty.
        chunks = pd.read_csv(
            text,
            sep=layout.delimiter,
            # One column more than the header has, so that a row with a stray delimiter shows there and shifts nothing.
            names=range(width + 1),
            skiprows=layout.skip,
            skip_blank_lines=False,
            skipinitialspace=True,
            keep_default_na=False,
            na_values=[""],
            decimal=decimal,
            dtype="string" if as_text else None,
            dtype_backend="numpy_nullable",
            low_memory=False,
            chunksize=_CELLS_AT_ONCE // width,
        )
        cells = pd.concat(chunks)
    if not isinstance(cells.index, pd.RangeIndex):  # pandas has taken the first row's extra cells for an index.
        raise UserError(f"row {layout.skip + 1} of {path} has more cells than the header's {width}")
    cells.index += layout.skip + 1
    if len(extra_cells := cells.pop(width).dropna()):
        raise UserError(f"row {extra_cells.index[0]} of {path} has more cells than the header's {width}")
    return cells.dropna(how="all") if cells[0].hasnans else cells


def _find_layout(lines: list[str], options: ReadOptions) -> _Layout | None:
    """Return the layout that a file's first lines show, or None if they are blank."""
    delimiters = [delimiter for delimiter in _DELIMITERS if any(delimiter in line for line in lines)]
    delimiters.sort(key=lambda delimiter: not _shows_a_header(lines, delimiter, options))
    for delimiter in delimiters:
        if layout := _layout_with_delimiter(lines, delimiter, options):
            return layout
    return _one_column_layout(_filled_rows(lines, "\t"), options.is_header, bool(options.header))


def _layout_with_delimiter(lines: list[str], delimiter: str, options: ReadOptions) -> _Layout | None:
    """Return the layout of several columns that the lines have under this delimiter, or None if it gives none."""
    rows = _filled_rows(lines, delimiter)
    untrimmed_rows = list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
    if not rows:
        return None
    first_row = rows[min(rows)]
    last_row = rows[max(rows)]
    width_counts = Counter(len(row) for row in rows.values())
    width = max(width_counts, key=lambda length: (width_counts[length], length))
    if (
        len(first_row) > width
        and all(len(untrimmed_rows[place]) == len(first_row) for place in rows)
        and options.is_header(first_row[0])
    ):
        width = len(first_row)  # Its last column is mostly blank.
    if width < 2:
        return None
    if delimiter == " " and not (_all_numbers(last_row) or options.is_data(last_row[0])):  # Spaces within a label.
        return None

    # The table starts at the first full row that names a column and has no fraction, or else at the first full row.
    full = [place for place, row in rows.items() if len(row) >= width]
    without_fractions = (place for place in full if not any(map(_FRACTION.fullmatch, rows[place])))
    start = next((place for place in without_fractions if any(map(options.is_header, rows[place]))), full[0])
    if any(map(options.is_data, rows[start])):
        return _Layout(delimiter, None, width, start)
    # pandas names the columns of an array 0, 1, 2 and so on.
    is_pandas = rows[start] == [str(place) for place in range(width)] and options.header is None
    if not _all_numbers(rows[start]) or is_pandas or (options.header and start == min(rows)):
        # A header may end in empty cells, over columns that are filled further down.
        header = rows[start] + [""] * (len(untrimmed_rows[start]) - len(rows[start]))
        return _Layout(delimiter, header, len(header), start + 1)
    if start == min(rows):
        return _Layout(delimiter, None, width, start)
    return None  # This is one column of decimal commas, under its header.


def _shows_a_header(lines: list[str], delimiter: str, options: ReadOptions) -> bool:
    """Tell whether the delimiter cuts the first line into headers, as the bar in the label `cat|dog` does not."""
    cells = next(csv.reader(lines[:1], delimiter=delimiter, skipinitialspace=True))
    return delimiter != " " and sum(map(options.is_header, cells)) > 1


def _one_column_layout(
    rows: dict[int, list[str]], is_header: Callable[[str], bool], has_header: bool
) -> _Layout | None:
    """Return the layout of a file with a single column, or None if it has no `rows`.

    Its header is the first of five rows that `is_header`; or else the last text above a column that is mostly numbers;
    or else the first row, if the user says that it `has_header`.
    """
    if not rows:
        return None
    headers = [place for place in list(rows)[:5] if is_header(rows[place][0])]
    numbers = [place for place, row in rows.items() if _all_numbers(row)]
    is_numeric = 2 * len(numbers) >= len(rows)
    if headers:
        header_place = headers[0]
    elif is_numeric and min(rows) < numbers[0]:
        header_place = max(place for place in rows if place < numbers[0])
    elif has_header:
        header_place = min(rows)
    else:
        return _Layout("\t", None, 1, min(rows))
    name = rows[header_place][0]
    return _Layout("\t", None if name == "0" else [name], 1, header_place + 1)  # pandas writes 0 for no name.


def _filled_rows(lines: list[str], delimiter: str) -> dict[int, list[str]]:
    """Return the cells of each row that is not blank, by its place and without its trailing empty cells."""
    rows = {}
    for place, row in enumerate(csv.reader(lines, delimiter=delimiter, skipinitialspace=True)):
        if filled := [index for index, cell in enumerate(row) if cell.strip()]:
            rows[place] = [cell.strip() for cell in row[: filled[-1] + 1]]
    return rows


def _all_numbers(row: list[str]) -> bool:
    return all(map(_NUMBER.fullmatch, row))
