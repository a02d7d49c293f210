"""The command that a process is carrying out. A worker gets it whole, and so never composes or sweeps again."""

import gc
import importlib
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from types import ModuleType

from omegaconf import DictConfig, OmegaConf

_current: ContextVar["Invocation"] = ContextVar("invocation")


@dataclass(frozen=True)
class Invocation:
    config: DictConfig
    overrides: list[str]  # As typed.
    in_sweep: bool

    @property
    def module(self) -> str:
        return f"calib_lightning.tasks.{'dry_run' if self.config.dry_run is True else self.config.task}"

    def run(self) -> object:
        _current.set(self)
        # Imported only now: Lightning takes seconds, and neither --help nor a report needs it.
        return _imported(self.module).run(self.config)


@cache
def _imported(module: str) -> ModuleType:
    """Imports make a million objects that never die. The garbage collector would walk them again and again."""
    gc.disable()
    try:
        return importlib.import_module(module)
    finally:
        gc.freeze()
        gc.enable()


def in_sweep() -> bool:
    return _current.get().in_sweep


def composed(key: str) -> object:
    """Returns a setting as Hydra has it, before any `auto` is resolved."""
    return OmegaConf.select(_current.get().config, key)


def overridden() -> list[str]:
    """The keys on the command line."""
    return [override.partition("=")[0].lstrip("+") for override in _current.get().overrides]
