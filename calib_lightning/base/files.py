"""What every stored file has in common: it appears whole or not at all, and it states its format."""

import csv
import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError

from calib_lightning.base.errors import UserError, storage_error

if TYPE_CHECKING:
    import pandas as pd


# The newest format of each kind of file, where that is not 1. docs/run-folder.md says what changed.
_FORMATS = {"config": 3, "predictors": 2, "variants": 2, "record": 2, "bundle": 3, "monitor": 2}

# The folders of an absolute path. A fraction such as 8/255 and a web address have a character before the slash.
_FOLDERS = re.compile(
    r"""(?:^|(?<=[\s=:'"(\[,]))(?:/|[A-Za-z]:\\)(?![\s/])(?:[^/\\\s'",]+(?: [^/\\\s'",=]+){0,2}[/\\])+"""
)


def format_of(kind: str) -> int:
    return _FORMATS.get(kind, 1)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which then becomes `path` in one step.

    It lies beside `path`, since a rename is atomic only within one file system. Its name is fixed, so what a killed
    process leaves there is removed by the next; the folder's lock keeps two writers apart.
    """
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.unlink(missing_ok=True)  # It may be a link, which must not be written through.
        partial.touch(exist_ok=False)
        mode = partial.stat().st_mode
        yield partial
        partial.chmod(mode)  # safetensors would let only the owner read it.
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError, SafetensorError) as error:
        raise storage_error(error, path) or error from error
    finally:
        with suppress(OSError):
            partial.unlink()


def refuse_links_out(folder: Path, parts: Iterable[str]) -> None:
    """Refuses a link to a folder elsewhere, among these `parts` of it or in them. A link to a file is only replaced."""
    for part in (folder / each for each in parts):
        inner = (Path(parent, name) for parent, names, _ in os.walk(part) for name in names)
        for link in filter(Path.is_symlink, chain([part], inner)):
            if not link.resolve().is_relative_to(folder.resolve()):
                raise UserError(
                    f"{link} is a link to {link.resolve()}, and nothing is written outside {folder}: replace it"
                )


def as_utf8(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_bytes(as_utf8(text))


def as_text(cell: Any) -> Any:
    """Puts an apostrophe before text that a spreadsheet would run as a formula."""
    return re.sub(r"^(?=\s*[=+\-@])(?!-?\d+$)", "'", cell) if isinstance(cell, str) else cell


def csv_bytes(table: "pd.DataFrame", header: bool = True) -> bytes:
    options: dict[str, Any] = {"header": header, "index": False, "float_format": "%.8g", "lineterminator": "\n"}
    cells = _as_text(table)
    if "\r" in (text := cells.to_csv(**options)):  # Which the csv module would leave unquoted, to start a new row.
        text = cells.to_csv(**options, quoting=csv.QUOTE_ALL)
    return as_utf8(text)


def _as_text(table: "pd.DataFrame") -> "pd.DataFrame":
    text = {
        name: column.map(lru_cache(typed=True)(as_text)) for name, column in table.items() if column.dtype.kind == "O"
    }
    return table.assign(**text).rename(columns=as_text)


def write_json(path: Path, name: str, content: Any) -> None:
    write_text(path, json.dumps({"format": format_of(name), name: content}, ensure_ascii=False))


def read_json(path: Path, name: str) -> Any:
    try:
        document = json.loads(path.read_bytes())
    except ValueError as error:
        raise damaged(path) from error
    check_format(document.get("format"), path, name)
    return document[name]


def damaged(path: Path) -> UserError:
    return UserError(f"{path} is damaged: restore it, or delete it and run the study again")


def check_format(version: object, path: Path, kind: str) -> None:
    if not isinstance(version, int):
        raise UserError(f"{path} was not written by calib_lightning")
    if version > (newest := format_of(kind)):
        raise UserError(f"{path} has format {version}, and this release reads up to {newest}: upgrade calib_lightning")


def shorten_paths(text: str) -> str:
    """Returns the text with each absolute path cut down to its last part, as in `…/labels.csv`."""
    return _FOLDERS.sub("…/", text)
