"""The settings in `--help`, each with the comment that it has in `conf/`."""

import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf

from calib_lightning.base import CONF

_LINE = re.compile(r"( *)(\w+):[^#]*(?:# (.*))?")
_MEANING_COLUMN, _WIDTH = 42, 120


def describe_settings(config: DictConfig) -> str:
    """A line for each setting of this command: `key=value`, as it is typed, and what it means."""
    values = OmegaConf.to_container(OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"]))
    return "\n".join(_lines(values, "", meanings(dict(config.hydra.runtime.choices)))).lstrip("\n")


def _lines(values: Any, prefix: str, known: dict[str, str]) -> Iterator[str]:
    for name, value in sorted(values.items(), key=lambda item: isinstance(item[1], dict) and bool(item[1])):
        key = prefix + name
        if isinstance(value, dict) and (value or prefix or key not in known):
            if value and not prefix:
                yield f"\n[{key}] {known.get(key, '')}".rstrip()
            yield from _lines(value, f"{key}.", known)
            continue
        typed = yaml.safe_dump([value], default_flow_style=True, width=10_000).strip()[1:-1].replace(", ", ",")
        meaning = textwrap.wrap(meaning_of(key, known), _WIDTH - _MEANING_COLUMN)
        setting = f"  {key}={value if isinstance(value, str) else typed} "
        yield (setting.ljust(_MEANING_COLUMN) + ("\n" + " " * _MEANING_COLUMN).join(meaning)).rstrip()


def meaning_of(key: str, known: dict[str, str]) -> str:
    """`attack.quick_pgd.steps` means what `steps` does in any other file of its group."""
    return known.get(key) or known.get(_in_any_selection(key), "")


def meanings(choices: dict[str, Any]) -> dict[str, str]:
    """By dotted key. Where the options of a group differ on a key, the chosen one's comment counts."""
    found: dict[str, str] = {}
    chosen = [path for group, option in choices.items() for path in _lineage(CONF / group / f"{option}.yaml")]
    for path in [CONF / "config.yaml", *chosen, *sorted(CONF.glob("*/*.yaml"))]:
        if path.parent.name == "experiment":
            continue
        for key, comment in _comments(path, [] if path.parent == CONF else [path.parent.name]):
            found = {key: comment, _in_any_selection(key): comment} | found
    return found


def _lineage(path: Path) -> Iterator[Path]:
    """A built-in option's file, and then those of its group that it starts from."""
    if path.is_file():
        yield path
        for parent in yaml.safe_load(path.read_bytes()).get("defaults", []):
            yield from _lineage(path.parent / f"{parent}.yaml") if isinstance(parent, str) else ()


def _in_any_selection(key: str) -> str:
    return re.sub(r"\..*\.", ".*.", key)


def _comments(path: Path, group: list[str]) -> Iterator[tuple[str, str]]:
    parents: list[str] = []
    for line in filter(None, map(_LINE.fullmatch, path.read_text(encoding="utf-8").splitlines())):
        parents[len(line[1]) // 2 :] = [line[2]]
        if line[3]:
            yield ".".join(group + parents), line[3]
