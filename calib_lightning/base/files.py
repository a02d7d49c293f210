"""What every stored file has in common: it appears whole or not at all, states its format, and is safe to share."""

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
_NEWEST_FORMATS = {"config": 3, "predictors": 2, "variants": 2, "record": 2, "bundle": 3, "monitor": 2}

# The folders of an absolute path. A fraction such as 8/255 and a web address have a character before the slash.
_FOLDERS_OF_PATH = re.compile(
    r"""(?:^|(?<=[\s=:'"(\[,]))(?:/|[A-Za-z]:\\)(?![\s/])(?:[^/\\\s'",]+(?: [^/\\\s'",=]+){0,2}[/\\])+"""
)


def newest_format_of(kind: str) -> int:
    """Return the version of the format in which this release writes a `kind` of file, such as "bundle"."""
    return _NEWEST_FORMATS.get(kind, 1)


def check_format(version: object, path: Path, kind: str) -> None:
    """Refuse a file that states no format `version`, or one that is newer than this release reads."""
    if not isinstance(version, int):
        raise UserError(f"{path} was not written by calib_lightning")
    if version > (newest := newest_format_of(kind)):
        raise UserError(f"{path} has format {version}, and this release reads up to {newest}: upgrade calib_lightning")


def damaged_bundle_error(path: Path, cause: str = "") -> UserError:
    """Return the error to raise for a file of a bundle that cannot be read."""
    why = f" ({cause})" if cause else ""
    return UserError(f"{path} is cut short or damaged{why}: copy the bundle again")


def damaged_file_error(path: Path) -> UserError:
    """Return the error to raise for a file of a run that cannot be read."""
    return UserError(f"{path} is damaged: restore it, or delete it and run the study again")


@contextmanager
def replacing_atomically(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which then becomes `path` in one step.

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
    """Refuse a link that leads out of `folder`, if it is one of the subfolders `parts` or a folder within them.

    A link to a file within them does no harm, since it is replaced and never written through.
    """
    for part in parts:
        subfolder = folder / part
        inner_folders = (Path(parent, name) for parent, names, _ in os.walk(subfolder) for name in names)
        for path in chain([subfolder], inner_folders):
            if path.is_symlink() and not path.resolve().is_relative_to(folder.resolve()):
                raise UserError(
                    f"{path} is a link to {path.resolve()}, and nothing is written outside {folder}: replace it"
                )


def as_utf8(text: str) -> bytes:
    """Encode text as UTF-8, escaping what has no encoding, such as the stray bytes of a file's name."""
    return text.encode(errors="backslashreplace")


def write_text(path: Path, text: str) -> None:
    """Write a UTF-8 file, whole or not at all."""
    with replacing_atomically(path) as partial:
        partial.write_bytes(as_utf8(text))


def write_json(path: Path, name: str, content: Any) -> None:
    """Write `content` under the key `name`, beside the format of that kind of file."""
    write_text(path, json.dumps({"format": newest_format_of(name), name: content}, ensure_ascii=False))


def read_json(path: Path, name: str) -> Any:
    """Return the content that `write_json` stored under `name`. Refuse a damaged file or a newer format."""
    try:
        document = json.loads(path.read_bytes())
    except ValueError as error:
        raise damaged_file_error(path) from error
    if not isinstance(document, dict):
        raise damaged_file_error(path)
    check_format(document.get("format"), path, name)
    if name not in document:
        raise damaged_file_error(path)
    return document[name]


def escape_formula(cell: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would run as a formula. Leave any other cell as it is."""
    return re.sub(r"^(?=\s*[=+\-@])(?!-?\d+$)", "'", cell) if isinstance(cell, str) else cell


def csv_bytes(table: "pd.DataFrame", header: bool = True) -> bytes:
    """Return the table as the content of a CSV file that is safe to open in a spreadsheet."""
    options: dict[str, Any] = {"header": header, "index": False, "float_format": "%.8g", "lineterminator": "\n"}
    cells = _escape_formulas_in(table)
    text = cells.to_csv(**options)
    if "\r" in text:  # The csv module leaves it unquoted, and a reader would start a new row there.
        text = cells.to_csv(**options, quoting=csv.QUOTE_ALL)
    return as_utf8(text)


def shorten_paths(text: str) -> str:
    """Return the text with each absolute path cut down to its last part, as in `…/labels.csv`."""
    return _FOLDERS_OF_PATH.sub("…/", text)


def _escape_formulas_in(table: "pd.DataFrame") -> "pd.DataFrame":
    """Return a copy of the table in which no header and no cell would run as a formula."""
    escaped = {
        name: column.map(lru_cache(typed=True)(escape_formula))
        for name, column in table.items()
        if column.dtype.kind == "O"
    }
    return table.assign(**escaped).rename(columns=escape_formula)
