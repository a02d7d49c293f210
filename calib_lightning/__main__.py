"""The command line."""

import importlib
import io
import os
import signal
import sys
from typing import NoReturn

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from calib_lightning._console import log, show_messages
from calib_lightning._errors import UserError
from calib_lightning.tasks import command_line

_TASKS = ("study", "train", "evaluate", "explain", "ensemble", "report", "score", "predict", "export")
_USERS_TO_FIX = (UserError, HydraException, OmegaConfBaseException)


def _refuse(error: Exception) -> NoReturn:
    log.error("%s", command_line.explain(error))
    sys.exit(2)


@hydra.main(version_base="1.3", config_path="pkg://calib_lightning.conf", config_name="config")
def _run(config: DictConfig) -> object:
    try:
        if config.task not in _TASKS:
            raise UserError(f"task={config.task} is not one of {', '.join(_TASKS)}")
        # Imported only now: Lightning takes seconds, and neither --help nor a report needs it.
        return importlib.import_module(f"calib_lightning.tasks.{config.task}").run(config)
    except _USERS_TO_FIX as error:
        if HydraConfig.get().mode == RunMode.MULTIRUN:
            raise  # Hydra goes on with the other jobs, and then says which one failed.
        _refuse(error)


def main() -> None:
    show_messages()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # Tables have signs, such as ∞, that not every locale has.
    OmegaConf.register_new_resolver("or", lambda value, fallback: value or fallback, replace=True)
    # The console script, unlike `python -m`, would not find a `model._target_` in the working directory.
    sys.path.append("")
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises its errors instead of printing them.
    sys.argv[1:] = map(command_line.quote_paths, sys.argv[1:])
    try:
        command_line.check_config_dir(sys.argv[1:])
        _run()
    except _USERS_TO_FIX as error:
        _refuse(error)
    except KeyboardInterrupt:
        log.info("Interrupted. The same command goes on from here.")
        sys.exit(128 + signal.SIGINT)


if __name__ == "__main__":
    main()
