"""`task=report runs=DIR`: rebuild tables, figures and pages from the records alone."""

from pathlib import Path

from omegaconf import DictConfig
from pydantic import ConfigDict

from calib_lightning._errors import UserError
from calib_lightning._settings import OneOrMore, Settings, UserPath
from calib_lightning.report.guarantees import AbstentionSettings
from calib_lightning.report.publish import publish
from calib_lightning.report.results import ReportSettings
from calib_lightning.store.run import RunFolder, find_runs
from calib_lightning.tasks.config import checked, plain
from calib_lightning.tasks.overrides import with_stored


class _Request(Settings):
    model_config = ConfigDict(extra="ignore")

    runs: OneOrMore[UserPath]
    report: ReportSettings
    abstention: AbstentionSettings


def run(config: DictConfig) -> None:
    values = plain(config)
    if not (paths := values["runs"] or values["run"] or values["out"]):
        raise UserError("task=report needs runs=: a run folder, a folder of them, or a list such as [a,b]")
    request = checked(_Request, values | {"runs": paths})
    for folder in [folder for path in request.runs for folder in _evaluated_runs(path)]:
        own = checked(_Request, with_stored(values, folder.read_config(), ["abstention"]) | {"runs": paths})
        with folder.locked():
            publish(folder, own.report, own.abstention)


def _evaluated_runs(path: Path) -> list[RunFolder]:
    folders = find_runs(path)
    if evaluated := [folder for folder in folders if folder.records.predictors()]:
        return evaluated
    raise UserError(f"{folders[0].path} has no records yet: task=study run={folders[0].path} makes them")
