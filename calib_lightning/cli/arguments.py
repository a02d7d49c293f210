"""Hydra's own flags: its help under Python 3.14, and the configs of `--config-dir` that it would ignore."""

import argparse
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from calib_lightning.base import CONF, UserError


@contextmanager
def lazy_help_allowed() -> Iterator[None]:
    """Turn off argparse's check that each help is a string.

    The check came with Python 3.14, and one help of Hydra 1.3 is only made when it is shown.
    """
    if (check := getattr(argparse._ActionsContainer, "_check_help", None)) is None:
        yield
        return
    argparse._ActionsContainer._check_help = lambda *_: None  # type: ignore[attr-defined]
    try:
        yield
    finally:
        argparse._ActionsContainer._check_help = check  # type: ignore[attr-defined]


def check_config_dir(arguments: list[str]) -> None:
    """Refuse a file in `--config-dir` that Hydra would ignore or misplace.

    Hydra silently prefers a built-in file to the user's of the same name, and misplaces an experiment with no header.
    """
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config-dir", "-cd", type=Path)
    parser.add_argument("--cfg", "-c", nargs="?")  # Hydra's own, which would otherwise be read as short for -cd.
    if (folder := parser.parse_known_args(arguments)[0].config_dir) is None:
        return
    if not folder.is_dir():
        raise UserError(f"--config-dir {folder} is not a folder")
    for path in sorted(folder.glob("*/*.yaml")):
        if (CONF / path.relative_to(folder)).exists():
            raise UserError(f"{path} has the name of a built-in config and would be ignored: rename it")
        is_chosen = path.parent.name == "experiment" and f"+experiment={path.stem}" in arguments
        if is_chosen and not re.match(rb"\s*#\s*@package\s", path.read_bytes()):
            raise UserError(f"{path} must begin with the line '# @package _global_', in UTF-8 with no byte-order mark")
