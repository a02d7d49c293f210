"""`task=report runs=DIR`: from the records alone, one run's report again, or a comparison of many."""

from pathlib import Path

from omegaconf import DictConfig
from pydantic import ConfigDict

from calib_lightning.analysis.guarantees import AbstentionSettings, renew_thresholds
from calib_lightning.base.errors import UserError
from calib_lightning.base.hashing import digest
from calib_lightning.base.settings import OneOrMore, Settings, UserPath
from calib_lightning.base.validation import checked
from calib_lightning.comparison.publish import compare
from calib_lightning.report.publish import publish
from calib_lightning.report.settings import ReportSettings
from calib_lightning.store.run import RunFolder, find_runs
from calib_lightning.store.sweep import SweepFolder
from calib_lightning.tasks.config import plain
from calib_lightning.tasks.invocation import overridden
from calib_lightning.tasks.overrides import with_stored


class _Request(Settings):
    model_config = ConfigDict(extra="ignore")

    runs: OneOrMore[UserPath]
    out: UserPath | None
    report: ReportSettings
    abstention: AbstentionSettings


def run(config: DictConfig) -> None:
    values = plain(config)
    if not (given := values["runs"] or values["run"]):
        given, values["out"] = values["out"], None
    if not given:
        raise UserError("task=report needs runs=: a run folder, a folder of them, or a list such as [a,b]")
    if "name" in overridden():
        raise UserError("task=report shows the names that the runs have: task=evaluate run=… name=… changes one")
    values["runs"] = given
    request = checked(_Request, values)
    folders = list({folder.path.resolve(): folder for path in request.runs for folder in find_runs(path)}.values())
    if not (evaluated := [folder for folder in folders if folder.records.predictors()]):
        raise UserError(f"{folders[0].path} has no records yet: task=study run={folders[0].path} makes them")
    studies = [folder for folder in evaluated if folder.read_config().get("made_by") in (None, "evaluate")]
    out = _comparison_folder(request, folders) if studies else None
    if out:
        out.claim()
    elif (baseline := request.report.baseline) not in (
        None,
        *(each.name for each in evaluated[0].records.predictors()),
    ):
        raise UserError(f"report.baseline={baseline} is no predictor of {evaluated[0].path}")

    # A comparison needs none of the runs' own reports, which take far longer to make than it does.
    changed = any(key.startswith(("abstention.", "report.corruptions", "report.images")) for key in overridden())
    for folder in evaluated:
        if not out or changed or not (folder.report.exists() and folder.results.exists()):
            own = checked(_Request, with_stored(values, folder.read_config(), ["abstention"]))
            with folder.locked():
                _remember(folder, own)
                renew_thresholds(folder, own.abstention)
                publish(folder, own.report, own.abstention)
    if out:
        warnings = [f"failed: {failure}" for path in request.runs for failure in SweepFolder(path).failures()]
        for folder in (folder for folder in folders if folder not in studies):
            why = "it is no study" if folder in evaluated else "it has not been evaluated"
            warnings.append(f"{folder.path.name} is left out: {why}")
        with out.files.locked():
            compare(studies, out, request.report, warnings)


def _remember(folder: RunFolder, request: _Request) -> None:
    """Stores the settings that the next report, and the bundles, must agree with."""
    config, changes = folder.read_config(), {}
    if config.get("report", {}).get("images", True) != request.report.images:
        changes["report"] = config.get("report", {}) | {"images": request.report.images}
    if any(key.startswith("abstention.") for key in overridden()):
        changes["abstention"] = request.abstention.model_dump()
    if changes:
        folder.write_config(config | changes)


def _comparison_folder(request: _Request, folders: list[RunFolder]) -> SweepFolder | None:
    """None if the request is for one run's own report."""
    first, *others = request.runs
    if request.out:
        return SweepFolder(request.out)
    if not others and not RunFolder(first).config.exists():
        return SweepFolder(first)
    if len(folders) == 1:
        return None
    return SweepFolder(Path("outputs").absolute() / f"comparison-{digest(sorted(map(str, request.runs)))[:8]}")
