"""Class names, as users list them."""

import unicodedata
from collections import Counter
from pathlib import Path

from calib_lightning.base.errors import UserError, one_line


def read_classes(given: list[str] | Path, setting: str) -> list[str]:
    """From a list, or from a text file with a name on each line."""
    try:
        lines = given if isinstance(given, list) else given.read_text(encoding="utf-8-sig").strip().splitlines()
    except (OSError, UnicodeError) as error:
        raise UserError(f"{setting} must be a list or a UTF-8 text file: {one_line(error)}") from error
    names = [unicodedata.normalize("NFC", line.strip()) for line in lines]
    if bad := [name for name, count in Counter(names).items() if count > 1 or not name]:
        raise UserError(f"{setting} has {f'{bad[0]!r} twice' if bad[0] else 'an empty line'}")
    return names
