"""`task=report runs=DIR`: from the records alone, one run's report again, or a comparison of many."""

from pathlib import Path

from pydantic import ConfigDict

from calib_lightning.analysis import AbstentionSettings, describe_decision, describe_label_decisions, renew_thresholds
from calib_lightning.base import OneOrMore, Settings, UserError, UserPath, check_settings, digest
from calib_lightning.report import ReportSettings, publish_comparison, publish_labels, publish_run
from calib_lightning.runs import DecisionSettings, RunFolder, SweepFolder, find_runs, records_by_label
from calib_lightning.studies.command import Command, Outcome
from calib_lightning.studies.scoring import refuse_deferring

_KEYS_OF_A_RUNS_REPORT = ("abstention.", "decision.", "report.corruptions", "report.images")


class _Request(Settings):
    model_config = ConfigDict(extra="ignore")

    runs: OneOrMore[UserPath]
    out: UserPath | None
    report: ReportSettings
    abstention: AbstentionSettings
    decision: DecisionSettings


def run_report(command: Command) -> Outcome | None:
    """Write a run's report again and return its folder, or write a comparison of several runs and return None."""
    values = command.complete_values()
    runs = values["runs"] or values["run"]
    if not runs:  # Then out= is what to report on.
        runs = values["out"]
        values["out"] = None
    if not runs:
        raise UserError("task=report needs runs=: a run folder, a folder of them, or a list such as [a,b]")
    if "name" in command.typed:
        raise UserError("task=report shows the names that the runs have: task=evaluate run=… name=… changes one")
    values["runs"] = runs
    # Whether a run has the typed score is checked for each run.
    request = check_settings(_Request, values | {"abstention": values["abstention"] | {"score": "entropy"}})
    by_real_path = {folder.path.resolve(): folder for path in request.runs for folder in find_runs(path)}
    folders = list(by_real_path.values())
    if not (evaluated := [folder for folder in folders if folder.records.predictors()]):
        raise UserError(f"{folders[0].path} has no records yet: task=study run={folders[0].path} makes them")
    studies = [folder for folder in evaluated if folder.read_config().get("made_by") in (None, "evaluate")]
    comparison = _comparison_folder(request, folders) if studies else None
    if comparison:
        comparison.claim()
    else:
        names = [predictor.name for predictor in evaluated[0].records.predictors()]
        if request.report.baseline not in (None, *names):
            raise UserError(f"report.baseline={request.report.baseline} is no predictor of {evaluated[0].path}")

    # A comparison needs none of the runs' own reports, which take far longer to make than it does.
    affects_runs = any(key.startswith(_KEYS_OF_A_RUNS_REPORT) for key in command.typed)
    for folder in evaluated:
        if not comparison or affects_runs or not (folder.report.exists() and folder.results.exists()):
            run_values = command.with_values(**values).laid_over(folder.read_config(), ["abstention", "decision"])
            own_scores = {"custom_scores": list(folder.read_config().get("scores", {}))}
            run_values["abstention"] = run_values["abstention"] | own_scores
            run_request = check_settings(_Request, run_values)
            with folder.locked():
                _remember(folder, run_request, command.typed)
                renew_thresholds(folder, run_request.abstention)
                if records_by_label(folder.records):
                    publish_labels(folder, run_request.report, run_request.abstention.confidence)
                else:
                    publish_run(folder, run_request.report, run_request.abstention)
    if comparison:
        warnings = [f"failed: {failure}" for path in request.runs for failure in SweepFolder(path).failures()]
        for folder in folders:
            if folder not in studies:
                reason = "it is no study" if folder in evaluated else "it has not been evaluated"
                warnings.append(f"{folder.path.name} is left out: {reason}")
        with comparison.files.locked():
            publish_comparison(studies, comparison, request.report, warnings)
    return None if comparison else Outcome(evaluated[0].path)


def _remember(folder: RunFolder, request: _Request, typed: list[str]) -> None:
    """Store the settings that the next report and the bundles must agree with."""
    config = folder.read_config()
    changes = {}
    has_several_labels = bool(records_by_label(folder.records))
    if has_several_labels:
        refuse_deferring(typed)
    if config.get("report", {}).get("images", True) != request.report.images:
        changes["report"] = config.get("report", {}) | {"images": request.report.images}
    if any(key.startswith("abstention.") for key in typed):
        changes["abstention"] = request.abstention.model_dump()
    if any(key.startswith("decision.") for key in typed):
        describe = describe_label_decisions if has_several_labels else describe_decision
        describe(folder.records, request.decision)
        changes["decision"] = request.decision.model_dump()
    if changes:
        folder.write_config(config | changes)


def _comparison_folder(request: _Request, folders: list[RunFolder]) -> SweepFolder | None:
    """Return the folder for the comparison, or None if the request is for one run's own report."""
    first, *others = request.runs
    if request.out:
        return SweepFolder(request.out)
    if not others and not RunFolder(first).config.exists():
        return SweepFolder(first)
    if len(folders) == 1:
        return None
    return SweepFolder(Path("outputs").absolute() / f"comparison-{digest(sorted(map(str, request.runs)))[:8]}")
