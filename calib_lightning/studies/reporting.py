"""`task=report runs=DIR`: from the records alone, one run's report again, or a comparison of many."""

from pathlib import Path

from pydantic import ConfigDict

from calib_lightning.analysis import AbstentionSettings, renew_thresholds
from calib_lightning.base import OneOrMore, Settings, UserError, UserPath, checked, digest
from calib_lightning.report import ReportSettings, compare, publish
from calib_lightning.runs import RunFolder, SweepFolder, find_runs
from calib_lightning.studies.command import Command, Outcome


class _Request(Settings):
    model_config = ConfigDict(extra="ignore")

    runs: OneOrMore[UserPath]
    out: UserPath | None
    report: ReportSettings
    abstention: AbstentionSettings


def run_report(command: Command) -> Outcome | None:
    """Return the run's folder, unless the report is a comparison."""
    values = command.complete_values()
    if not (given := values["runs"] or values["run"]):
        given, values["out"] = values["out"], None
    if not given:
        raise UserError("task=report needs runs=: a run folder, a folder of them, or a list such as [a,b]")
    if "name" in command.typed:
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
    changed = any(key.startswith(("abstention.", "report.corruptions", "report.images")) for key in command.typed)
    for folder in evaluated:
        if not out or changed or not (folder.report.exists() and folder.results.exists()):
            own = checked(_Request, command.with_values(**values).laid_over(folder.read_config(), ["abstention"]))
            with folder.locked():
                _remember(folder, own, command.typed)
                renew_thresholds(folder, own.abstention)
                publish(folder, own.report, own.abstention)
    if out:
        warnings = [f"failed: {failure}" for path in request.runs for failure in SweepFolder(path).failures()]
        for folder in (folder for folder in folders if folder not in studies):
            why = "it is no study" if folder in evaluated else "it has not been evaluated"
            warnings.append(f"{folder.path.name} is left out: {why}")
        with out.files.locked():
            compare(studies, out, request.report, warnings)
    return None if out else Outcome(evaluated[0].path)


def _remember(folder: RunFolder, request: _Request, typed: list[str]) -> None:
    """Stores the settings that the next report, and the bundles, must agree with."""
    config, changes = folder.read_config(), {}
    if config.get("report", {}).get("images", True) != request.report.images:
        changes["report"] = config.get("report", {}) | {"images": request.report.images}
    if any(key.startswith("abstention.") for key in typed):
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
