"""`task=report runs=DIR`: rebuild tables, figures and pages from the records alone."""

from pathlib import Path

from omegaconf import DictConfig
from pydantic import ConfigDict

from calib_lightning._errors import UserError
from calib_lightning._settings import OneOrMore, Settings, UserPath
from calib_lightning.report.publish import publish
from calib_lightning.report.results import ReportSettings
from calib_lightning.store.run import RunFolder
from calib_lightning.tasks.config import checked, plain


class _Request(Settings):
    model_config = ConfigDict(extra="ignore")

    runs: OneOrMore[UserPath]
    report: ReportSettings


def run(config: DictConfig) -> None:
    values = plain(config)
    if not (paths := values["runs"] or values["run"] or values["out"]):
        raise UserError("task=report needs runs=: a run folder, a folder of them, or a list such as [a,b]")
    request = checked(_Request, values | {"runs": paths})
    for folder in [folder for path in request.runs for folder in _evaluated_runs(path)]:
        with folder.locked():
            publish(folder, request.report)


def _evaluated_runs(path: Path) -> list[RunFolder]:
    folders = [RunFolder(folder) for folder in [path, *sorted(path.glob("*/"))]]
    if evaluated := [folder for folder in folders if folder.config.exists() and folder.records.predictors()]:
        return evaluated
    if folders[0].config.exists():
        raise UserError(f"{path} has no records yet: task=study run={path} makes them")
    raise UserError(f"found no evaluated run in {path}")
