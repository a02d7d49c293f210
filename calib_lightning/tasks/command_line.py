"""Smoothing over Hydra's command line: paths that it cannot parse, configs that it ignores, errors that it buries."""

import argparse
import re
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, InstantiationException, MissingConfigException, OverrideParseException
from omegaconf.errors import OmegaConfBaseException

from calib_lightning.base.errors import Crash, UserError, one_line, suggest
from calib_lightning.tasks.help import BUILT_IN

USERS_TO_FIX = (UserError, HydraException, OmegaConfBaseException)

_PATH_OVERRIDE = re.compile(
    r"(\+{0,2}(?:out|runs?|file|labels|bundle|input|[\w.]+\.(?:root|weights|frost_photographs|transfer_from)))=(.+)",
    re.DOTALL,
)
_PATH_OR_LIST = re.compile(r"(\w+\.classes|report\.style)=([^[].*)", re.DOTALL)
_FREE_TEXT = re.compile(r"(name(?==(?:[^,]|, )*$)|report\.baseline)=(.+)", re.DOTALL)  # name=a,b is a sweep.


def quote_paths(argument: str) -> str:
    """Hydra rejects a bare path or name with accents, brackets or `=`. `[a,b]` stays a list of paths."""
    match = _PATH_OVERRIDE.fullmatch(argument) or _PATH_OR_LIST.fullmatch(argument) or _FREE_TEXT.fullmatch(argument)
    if match is None or match[2] == "null" or match[2].lstrip("[")[:1] in ("'", '"'):
        return argument
    key, value = match.groups()

    def quoted(path: str) -> str:
        return QuotedString(path, Quote.single).with_quotes()

    if key == "runs" and value.startswith("[") and value.endswith("]") and not Path(value).exists():
        return f"{key}=[{','.join(quoted(path.strip()) for path in value[1:-1].split(','))}]"
    if key != "out" and "," in value and all(Path(path).exists() for path in value.split(",")):
        return f"{key}={','.join(map(quoted, value.split(',')))}"  # A sweep over paths.
    return f"{key}={quoted(value)}"


def check_config_dir(arguments: list[str]) -> None:
    """Hydra silently prefers a built-in file to the user's of the same name, and misplaces one with no header."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config-dir", "-cd", type=Path)
    parser.add_argument("--cfg", "-c", nargs="?")  # Hydra's own, which would otherwise be read as short for -cd.
    if (folder := parser.parse_known_args(arguments)[0].config_dir) is None:
        return
    if not folder.is_dir():
        raise UserError(f"--config-dir {folder} is not a folder")
    for path in sorted(folder.glob("*/*.yaml")):
        if (BUILT_IN / path.relative_to(folder)).exists():
            raise UserError(f"{path} has the name of a built-in config and would be ignored: rename it")
        is_chosen = path.parent.name == "experiment" and f"+experiment={path.stem}" in arguments
        if is_chosen and not re.match(rb"\s*#\s*@package\s", path.read_bytes()):
            raise UserError(f"{path} must begin with the line '# @package _global_', in UTF-8 with no byte-order mark")


def explain(error: Exception) -> str:
    """One line for an error in the settings."""
    message = str(error)
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        return f"{group}={name} is not one of {', '.join(error.options)}"
    if isinstance(error, OverrideParseException):
        return f"cannot read '{error.override}': write key=value, and quote a value that has special characters"
    if unknown := re.match(r"Could not override '([^']+)'", message):
        key = unknown[1]
        if key == "experiment":
            return "an experiment is added with a plus: +experiment=NAME"
        others = [known for known in _built_in_keys() if known != key]
        if key in _built_in_keys():
            return f"{key} is not a setting of the chosen {key.partition('.')[0]}"
        hint = suggest(key, others)
        if key.startswith("trainer."):
            hint += f"{' ' if hint else '. '}Other Trainer arguments take a plus: +{key}=…"
        return f"there is no setting {key}{hint}"
    return one_line(error) if isinstance(error, UserError | InstantiationException) else message.splitlines()[0]


def reportable(error: Exception) -> UserError | Crash:
    """As plain text, which can pass between processes. Only a crash keeps its traceback."""
    if isinstance(error, USERS_TO_FIX):
        return UserError(explain(error))
    if isinstance(error, Crash):
        return error
    return Crash(f"{type(error).__name__}: {one_line(error)}", "".join(traceback.format_exception(error)))


def _built_in_keys() -> list[str]:
    def keys(node: Any, prefix: str) -> Iterator[str]:
        for name, value in node.items() if isinstance(node, dict) else ():
            yield prefix + name
            yield from keys(value, f"{prefix}{name}.")

    found = list(keys(yaml.safe_load((BUILT_IN / "config.yaml").read_bytes()), ""))
    for path in BUILT_IN.glob("*/*.yaml"):
        found += [path.parent.name, *keys(yaml.safe_load(path.read_bytes()), f"{path.parent.name}.")]
    return found
