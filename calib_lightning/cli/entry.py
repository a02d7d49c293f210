"""The command line."""

import os
import signal
import sys
from typing import NoReturn

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from calib_lightning.base import (
    CONF,
    Crash,
    UserError,
    keep_freed_memory,
    log,
    one_line_if_storage_fails,
    show_messages,
)
from calib_lightning.cli.arguments import check_config_dir, lazy_help_allowed
from calib_lightning.cli.help import describe_settings
from calib_lightning.studies import Command
from calib_lightning.tasks import (
    USER_FIXABLE_ERRORS,
    allow_keys_of_stored_run,
    explain_settings_error,
    quote_paths,
    resolve_config,
    run_task,
    under_torchrun,
    unquote_paths,
)


@hydra.main(version_base="1.3", config_path=str(CONF), config_name="config")
def _run(config: DictConfig) -> float | None:
    """Carry out one job, and return what a Hydra sweeper minimises."""
    hydra_config = HydraConfig.get()
    in_sweep = hydra_config.mode == RunMode.MULTIRUN
    try:
        words = [unquote_paths(argument) for argument in sys.argv[1:]]
        command = Command(resolve_config(config), list(hydra_config.overrides.task), words, in_sweep, owns_process=True)
        with one_line_if_storage_fails():
            outcome = run_task(command)
        return outcome.validation_nll if outcome else None
    except (Crash, *USER_FIXABLE_ERRORS) as error:
        if in_sweep:
            raise
        if isinstance(error, Crash):
            _exit_with_error(error.traceback or str(error), 1)
        _exit_with_error(explain_settings_error(error), 2)


def main() -> None:
    """Run `calib` with the arguments in `sys.argv`. Bad input exits with status 2, and a crash with 1."""
    keep_freed_memory()
    show_messages()
    OmegaConf.register_new_resolver("or", lambda value, fallback: value or fallback, replace=True)
    OmegaConf.register_new_resolver(
        "described", lambda *, _root_: describe_settings(_root_).replace("$", "$$"), replace=True
    )
    # The console script, unlike `python -m`, would not find a `model._target_` in the working directory.
    sys.path.append("")
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises its errors instead of printing them.
    sys.argv[1:] = map(quote_paths, sys.argv[1:])
    try:
        if under_torchrun() and {"-m", "--multirun"}.intersection(sys.argv[1:]):
            raise UserError("torchrun starts one job: for a sweep, leave it out and set trainer.devices=")
        check_config_dir(sys.argv[1:])
        sys.argv[1:] = allow_keys_of_stored_run(sys.argv[1:])
        with lazy_help_allowed(), one_line_if_storage_fails():
            _run()
    except USER_FIXABLE_ERRORS as error:
        _exit_with_error(explain_settings_error(error), 2)
    except KeyboardInterrupt:
        log.info("Interrupted. The same command goes on from here.")
        sys.exit(128 + signal.SIGINT)


def _exit_with_error(message: str, status: int) -> NoReturn:
    """Log the error, and exit with this status."""
    log.error("%s", message)
    sys.exit(status)
