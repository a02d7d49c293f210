"""Users' own classes and functions, which settings name as `_target_`."""

import inspect
import pkgutil
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from pydantic import ConfigDict, Field

from calib_lightning.base.errors import UserError, one_line
from calib_lightning.base.settings import Settings

TARGET = "_target_"


class Target(Settings):
    """A `_target_`. Any further keys are its arguments."""

    model_config = ConfigDict(extra="allow")

    target: str = Field(alias=TARGET)

    @property
    def config(self) -> dict[str, Any]:
        return {TARGET: self.target, **(self.model_extra or {})}


def label_of(target: str) -> str:
    """The class's name, in lower case."""
    return target.replace(":", ".").rpartition(".")[2].lower()


def targets_in(value: object) -> list[str]:
    """Every `_target_` in these settings, at any depth."""
    own = [str(value[TARGET])] if isinstance(value, Mapping) and TARGET in value else []
    inner = value.values() if isinstance(value, Mapping) else value if isinstance(value, list) else ()
    return [*own, *(target for each in inner for target in targets_in(each))]


def calls_in(value: object) -> list[Mapping[str, Any]]:
    """Returns the outermost settings that have a `_target_`, each with all its arguments."""
    if isinstance(value, Mapping) and TARGET in value:
        return [value]
    inner = value.values() if isinstance(value, Mapping) else value if isinstance(value, list) else ()
    return [call for each in inner for call in calls_in(each)]


def names_code(value: object) -> bool:
    return bool(targets_in(value))


def instantiate(config: Any) -> Any:
    """Hydra's, with plain lists and dicts as arguments."""
    from hydra.utils import instantiate  # Imported only now: most bundles load without Hydra.

    return instantiate(config, _convert_="all")


def bind(config: Mapping[str, Any], setting: str) -> partial:
    """The target with the arguments that `config` gives it, not yet called. `setting` is its name in messages."""
    from hydra.errors import InstantiationException

    target = str(config[TARGET])
    try:
        pkgutil.resolve_name(target)  # Hydra's own message would not say why an import fails.
        return instantiate({**config, TARGET: target.replace(":", "."), "_partial_": True})
    except (ImportError, AttributeError, ValueError, InstantiationException) as error:
        raise _failed(config, setting, error) from error


def call(config: Mapping[str, Any], setting: str, *arguments: Any, **defaults: Any) -> Any:
    """What the target returns. It gets those of the `defaults` that it has parameters for and `config` does not set."""
    bound = bind(config, setting)
    try:
        accepted = inspect.signature(bound.func).parameters.keys() - bound.keywords.keys() if defaults else set()
        return bound(*arguments, **{name: value for name, value in defaults.items() if name in accepted})
    except (AttributeError, TypeError, ValueError) as error:
        raise _failed(config, setting, error) from error


def function_from(config: Mapping[str, Any], setting: str) -> Callable[..., Any]:
    """For a target that is the function itself, or a class or a factory that makes it."""
    bound = bind(config, setting)
    if config.get("_partial_") or not (inspect.isclass(bound.func) or _needs_nothing_more(bound)):
        return bound
    if not callable(made := call(config, setting)):
        raise UserError(f"{setting}.{TARGET}={config[TARGET]} must give a function, not a {type(made).__name__}")
    return made


def _needs_nothing_more(bound: partial) -> bool:
    try:
        inspect.signature(bound.func).bind(*bound.args, **bound.keywords)
    except (TypeError, ValueError):
        return False
    return True


def _failed(config: Mapping[str, Any], setting: str, error: Exception) -> UserError:
    return UserError(f"could not make {setting}.{TARGET}={config[TARGET]}: {one_line(error)}")
