"""The command line."""

import os
import signal
import sys
from typing import NoReturn

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from calib_lightning.base.errors import Crash, UserError, one_line_if_storage_fails
from calib_lightning.base.presets import CONF
from calib_lightning.launch.allocator import keep_memory
from calib_lightning.launch.dispatch import dispatch
from calib_lightning.launch.ranks import under_torchrun
from calib_lightning.runtime.console import log, show_messages
from calib_lightning.tasks import command_line
from calib_lightning.tasks.help import describe_settings
from calib_lightning.tasks.invocation import Invocation

_NO_TELEMETRY = {"WANDB_ERROR_REPORTING": "false", "HF_HUB_DISABLE_TELEMETRY": "1", "ORT_DISABLE_TELEMETRY": "1"}


def _leave(message: str, status: int) -> NoReturn:
    log.error("%s", message)
    sys.exit(status)


@hydra.main(version_base="1.3", config_path=str(CONF), config_name="config")
def _run(config: DictConfig) -> object:
    typed = HydraConfig.get()
    job = Invocation(config, list(typed.overrides.task), typed.mode == RunMode.MULTIRUN)
    try:
        with one_line_if_storage_fails():
            return dispatch(job)
    except (Crash, *command_line.USERS_TO_FIX) as error:
        if job.in_sweep:
            raise
        if isinstance(error, Crash):
            _leave(error.traceback or str(error), 1)
        _leave(command_line.explain(error), 2)


def main() -> None:
    keep_memory()
    show_messages()
    OmegaConf.register_new_resolver("or", lambda value, fallback: value or fallback, replace=True)
    OmegaConf.register_new_resolver(
        "described", lambda *, _root_: describe_settings(_root_).replace("$", "$$"), replace=True
    )
    # The console script, unlike `python -m`, would not find a `model._target_` in the working directory.
    sys.path.append("")
    for name, value in _NO_TELEMETRY.items():
        os.environ.setdefault(name, value)
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises its errors instead of printing them.
    sys.argv[1:] = map(command_line.quote_paths, sys.argv[1:])
    try:
        if under_torchrun() and {"-m", "--multirun"}.intersection(sys.argv[1:]):
            raise UserError("torchrun starts one job: for a sweep, leave it out and set trainer.devices=")
        command_line.check_config_dir(sys.argv[1:])
        sys.argv[1:] = command_line.on_the_runs_groups(sys.argv[1:])
        with command_line.lazy_help_allowed(), one_line_if_storage_fails():
            _run()
    except command_line.USERS_TO_FIX as error:
        _leave(command_line.explain(error), 2)
    except KeyboardInterrupt:
        log.info("Interrupted. The same command goes on from here.")
        sys.exit(128 + signal.SIGINT)


if __name__ == "__main__":
    main()
