"""`task=dashboard logger=wandb`: a ready view of the project's runs in W&B."""

from pathlib import Path

import wandb

from calib_lightning.base import OutputFolder, Settings, UserError, UserPath, error_in_one_line, log
from calib_lightning.studies import Command
from calib_lightning.tracking import WandbLoggerSettings, build_workspace, is_logged_in_to_wandb


class _Request(Settings):
    logger: WandbLoggerSettings
    out: UserPath | None


def run_dashboard(command: Command) -> None:
    """Save the dashboard in W&B or, if the user is not logged in, write its layout to dashboard.json."""
    if command.values["logger"]["name"] != "wandb":
        raise UserError("task=dashboard needs logger=wandb")
    request = command.own_settings(_Request)
    project = request.logger.project
    entity = request.logger.entity
    if not is_logged_in_to_wandb():
        path = (request.out or Path("outputs")) / "dashboard.json"
        layout = build_workspace(entity or "", project)._to_model().spec.model_dump_json(by_alias=True, indent=1)
        out = OutputFolder(path.parent)
        with out.locked():
            out.write(path.name, layout.encode())
        log.warning("W&B is offline, so only the layout was written, to %s. Run this again after `wandb login`", path)
        return
    try:
        log.info("Dashboard: %s", build_workspace(entity or wandb.Api().default_entity or "", project).save().url)
    except Exception as error:  # The client has no common class for its failures.
        raise UserError(f"W&B did not save the dashboard: {error_in_one_line(error)}") from error
