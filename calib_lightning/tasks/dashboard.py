"""`task=dashboard logger=wandb`: a ready view of the project's runs in W&B."""

from pathlib import Path

import wandb
from omegaconf import DictConfig

from calib_lightning.base.errors import UserError, one_line
from calib_lightning.base.settings import Settings, UserPath
from calib_lightning.runtime.console import log
from calib_lightning.store.output import OutputFolder
from calib_lightning.tasks.overrides import own_settings
from calib_lightning.tracking.dashboard import dashboard
from calib_lightning.tracking.settings import Wandb
from calib_lightning.tracking.wandb_run import is_logged_in


class _Request(Settings):
    logger: Wandb
    out: UserPath | None


def run(config: DictConfig) -> None:
    if config.logger.name != "wandb":
        raise UserError("task=dashboard needs logger=wandb")
    request = own_settings(_Request, config)
    project, entity = request.logger.project, request.logger.entity
    if not is_logged_in():
        path = (request.out or Path("outputs")) / "dashboard.json"
        layout = dashboard(entity or "", project)._to_model().spec.model_dump_json(by_alias=True, indent=1)
        with (out := OutputFolder(path.parent)).locked():
            out.write(path.name, layout.encode())
        log.warning("W&B is offline, so only the layout was written, to %s. Run this again after `wandb login`", path)
        return
    try:
        log.info("Dashboard: %s", dashboard(entity or wandb.Api().default_entity or "", project).save().url)
    except Exception as error:  # The client has no common class for its failures.
        raise UserError(f"W&B did not save the dashboard: {one_line(error)}") from error
