"""The settings in `--help`, each with the comment that it has in `conf/`."""

import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf

from calib_lightning.base import CONF

_SETTING_LINE = re.compile(r"(?P<indent> *)(?P<name>\w+):[^#]*(?:# (?P<comment>.*))?")  # A line of YAML in `conf/`.
_MEANING_COLUMN = 42  # The column of the help at which a setting's meaning starts.
_LINE_WIDTH = 120


def describe_settings(config: DictConfig) -> str:
    """Return a line for each setting of this command: `key=value`, as it is typed, and what it means."""
    values = OmegaConf.to_container(OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"]))
    return "\n".join(_lines(values, "", read_setting_comments(dict(config.hydra.runtime.choices)))).lstrip("\n")


def look_up_setting_comment(key: str, comments: dict[str, str]) -> str:
    """Return a setting's comment. `attack.quick_pgd.steps` means what `steps` does in any other file of its group."""
    return comments.get(key) or comments.get(_in_any_selection(key), "")


def read_setting_comments(choices: dict[str, Any]) -> dict[str, str]:
    """Return the comments in `conf/` by dotted key. Where a group's options differ on a key, the chosen one counts."""
    comments: dict[str, str] = {}
    chosen = [path for group, option in choices.items() for path in _lineage(CONF / group / f"{option}.yaml")]
    for path in [CONF / "config.yaml", *chosen, *sorted(CONF.glob("*/*.yaml"))]:
        if path.parent.name == "experiment":
            continue
        for key, comment in _comments(path, [] if path.parent == CONF else [path.parent.name]):
            comments.setdefault(key, comment)
            comments.setdefault(_in_any_selection(key), comment)
    return comments


def _lines(values: Any, prefix: str, comments: dict[str, str]) -> Iterator[str]:
    """Yield the lines of help for nested settings: first the plain ones, then each group under its heading."""
    for name, value in sorted(values.items(), key=lambda item: isinstance(item[1], dict) and bool(item[1])):
        key = prefix + name
        if isinstance(value, dict) and (value or prefix or key not in comments):
            if value and not prefix:
                yield f"\n[{key}] {comments.get(key, '')}".rstrip()
            yield from _lines(value, f"{key}.", comments)
            continue
        typed = yaml.safe_dump([value], default_flow_style=True, width=10_000).strip()[1:-1].replace(", ", ",")
        meaning = textwrap.wrap(look_up_setting_comment(key, comments), _LINE_WIDTH - _MEANING_COLUMN)
        setting = f"  {key}={value if isinstance(value, str) else typed} "
        yield (setting.ljust(_MEANING_COLUMN) + ("\n" + " " * _MEANING_COLUMN).join(meaning)).rstrip()


def _lineage(path: Path) -> Iterator[Path]:
    """Yield a built-in option's file, and then the files of its group that it starts from."""
    if path.is_file():
        yield path
        for parent in yaml.safe_load(path.read_bytes()).get("defaults", []):
            if isinstance(parent, str):
                yield from _lineage(path.parent / f"{parent}.yaml")


def _in_any_selection(key: str) -> str:
    """Return the key with a wildcard for its middle: `attack.pgd.steps` becomes `attack.*.steps`."""
    return re.sub(r"\..*\.", ".*.", key)


def _comments(path: Path, group: list[str]) -> Iterator[tuple[str, str]]:
    """Yield the dotted key and the comment of each commented setting in a YAML file, under the prefix `group`."""
    nested_names: list[str] = []
    for line in path.read_text(encoding="utf-8").splitlines():
        if match := _SETTING_LINE.fullmatch(line):
            depth = len(match["indent"]) // 2
            nested_names[depth:] = [match["name"]]
            if match["comment"]:
                yield ".".join(group + nested_names), match["comment"]
