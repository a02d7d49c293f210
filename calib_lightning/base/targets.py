"""Users' own classes and functions, which settings name as `_target_`."""

import ast
import inspect
import pkgutil
import sysconfig
import textwrap
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, Field

from calib_lightning.base.errors import UserError, error_in_one_line
from calib_lightning.base.hashing import digest
from calib_lightning.base.settings import Settings

TARGET = "_target_"


class Target(Settings):
    """Settings that name a class or a function as `_target_`. Any further keys are its arguments."""

    model_config = ConfigDict(extra="allow")

    target: str = Field(alias=TARGET)

    @property
    def config(self) -> dict[str, Any]:
        """The `_target_` and its arguments, as `instantiate` takes them."""
        return {TARGET: self.target, **(self.model_extra or {})}


def target_label(target: str) -> str:
    """Return the last part of a target's dotted name, in lower case."""
    return target.replace(":", ".").rpartition(".")[2].lower()


def targets_in(value: object) -> list[str]:
    """Return every `_target_` in these settings, at any depth."""
    targets = [str(value[TARGET])] if isinstance(value, Mapping) and TARGET in value else []
    for child in _children(value):
        targets += targets_in(child)
    return targets


def target_configs_in(value: object) -> list[Mapping[str, Any]]:
    """Return the outermost settings that have a `_target_`, each with all its arguments."""
    if isinstance(value, Mapping) and TARGET in value:
        return [value]
    return [config for child in _children(value) for config in target_configs_in(child)]


def names_code(value: object) -> bool:
    """Tell whether these settings have a `_target_`, so that using them imports and runs code."""
    return bool(targets_in(value))


def source_digest(target: str) -> str | None:
    """Return a digest of a class's or a function's source, or None if it has none or is an installed library's.

    Comments and layout do not count, and what the code calls is not followed.
    """
    with suppress(UserError, OSError, TypeError, SyntaxError):
        code = bind_target({TARGET: target}, target).func
        if not Path(inspect.getfile(code)).is_relative_to(sysconfig.get_path("purelib")):
            return digest(ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(code)))))
    return None


def target_digest(config: Mapping[str, Any]) -> str:
    """Return a digest of a target's arguments, and of the source of all the code that they name."""
    return digest(config, [source_digest(target) for target in targets_in(config)])


def instantiate(config: Any) -> Any:
    """Call Hydra's `instantiate`, giving the target plain lists and dicts as arguments."""
    from hydra.utils import instantiate  # Imported only now: most bundles load without Hydra.

    return instantiate(config, _convert_="all")


def bind_target(config: Mapping[str, Any], setting: str) -> partial:
    """Return the target with the arguments that `config` gives it, not yet called. `setting` names it in messages."""
    from hydra.errors import InstantiationException

    target = str(config[TARGET])
    try:
        pkgutil.resolve_name(target)  # Hydra's own message would not say why an import fails.
        return instantiate({**config, TARGET: target.replace(":", "."), "_partial_": True})
    except (ImportError, AttributeError, ValueError, InstantiationException) as error:
        raise _target_error(config, setting, error) from error


def call_target(config: Mapping[str, Any], setting: str, *arguments: Any, **defaults: Any) -> Any:
    """Call the target, and return its result. `setting` names it in messages.

    It gets those of the `defaults` that it has parameters for and that `config` does not set.
    """
    bound = bind_target(config, setting)
    try:
        accepted = inspect.signature(bound.func).parameters.keys() - bound.keywords.keys() if defaults else set()
        return bound(*arguments, **{name: value for name, value in defaults.items() if name in accepted})
    except (AttributeError, TypeError, ValueError) as error:
        raise _target_error(config, setting, error) from error


def function_from_target(config: Mapping[str, Any], setting: str) -> Callable[..., Any]:
    """Return the function that a target stands for: the target itself, or what it makes as a class or a factory."""
    bound = bind_target(config, setting)
    if config.get("_partial_") or not (inspect.isclass(bound.func) or _needs_nothing_more(bound)):
        return bound
    made = call_target(config, setting)
    if not callable(made):
        raise UserError(f"{setting}.{TARGET}={config[TARGET]} must give a function, not a {type(made).__name__}")
    return made


def _needs_nothing_more(bound: partial) -> bool:
    """Tell whether it can be called with no further argument, as a factory can."""
    try:
        inspect.signature(bound.func).bind(*bound.args, **bound.keywords)
    except (TypeError, ValueError):
        return False
    return True


def _target_error(config: Mapping[str, Any], setting: str, error: Exception) -> UserError:
    return UserError(f"could not make {setting}.{TARGET}={config[TARGET]}: {error_in_one_line(error)}")


def _children(value: object) -> Iterable[object]:
    """Return the values of a dict or the items of a list. Any other setting has none."""
    if isinstance(value, Mapping):
        return value.values()
    return value if isinstance(value, list) else ()
