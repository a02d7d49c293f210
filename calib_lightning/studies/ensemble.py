"""`task=ensemble runs=SWEEP members=M`: the best runs of a search as one predictor, in a run folder of its own."""

from dataclasses import dataclass
from typing import Annotated, Any

import torch
from pydantic import ConfigDict, Field
from torch import Tensor

from calib_lightning.base import (
    MissingTraining,
    OneOrMore,
    Settings,
    UserError,
    UserPath,
    check_settings,
    distributed,
    log,
    progress,
)
from calib_lightning.methods import ChosenMember, MemberSelection, select_members, validation_nll
from calib_lightning.runs import RunFolder, find_runs
from calib_lightning.studies.assembly import reopen_run
from calib_lightning.studies.command import Command, Outcome
from calib_lightning.studies.evaluating import evaluate_and_report
from calib_lightning.studies.jobs import open_job
from calib_lightning.studies.settings import DATA_KEYS_NOT_AFFECTING_TRAINING, TRAINING_GROUPS, Request

# The settings of the training groups that may be typed, since they change no member's weights.
_ADJUSTABLE = {
    *("method.predictors", "method.calibrators", "trainer.accelerator", "trainer.devices"),
    *(f"data.{key}" for key in DATA_KEYS_NOT_AFFECTING_TRAINING),
}


class _Search(Settings):
    """The settings that say which runs to choose among, and how."""

    model_config = ConfigDict(extra="ignore")

    runs: OneOrMore[UserPath]
    members: Annotated[int, Field(ge=2)]
    selection: MemberSelection


@dataclass(frozen=True)
class _Candidate:
    """A run's own predictor, which may become a member."""

    chosen: ChosenMember
    log_likelihoods: Tensor  # [N], the log-probability of each validation image's class
    division: str  # Identifies the images and their division into splits.


def run_ensemble(command: Command) -> Outcome:
    """Choose members among finished runs by their validation NLL, and evaluate them as one predictor."""
    values = command.complete_values()
    if values["runs"] is None or values["run"] is not None:
        raise UserError("task=ensemble needs runs=: the folder of a sweep, or a list such as [a,b]")
    for key in command.typed:
        if key.partition(".")[0] in ("experiment", *TRAINING_GROUPS) and key not in _ADJUSTABLE:
            raise UserError(f"task=ensemble takes its members as they are, so {key} cannot be set")
    search = check_settings(_Search, values)
    candidates = _candidates([folder for path in search.runs for folder in find_runs(path)], command)
    if len(candidates) < search.members:
        raise UserError(f"members={search.members}, but runs= holds {len(candidates)} different finished runs")

    order = select_members([candidate.log_likelihoods for candidate in candidates], search.members, search.selection)
    runs = [candidates[index].chosen for index in order]
    for chosen in runs:
        log.info("Member: %s of %s, validation NLL %.4f", chosen.predictor, chosen.run.name, chosen.validation_nll)
    method = {key: values["method"][key] for key in ("predictors", "calibrators")}
    method |= {"selection": search.selection, "tune_on": runs[0].method["tune_on"]}
    request = _request(RunFolder(runs[0].run), command, method={"name": "selected_ensemble", "runs": runs, **method})
    with open_job(request) as (request, job, plan):
        return evaluate_and_report(request, job, plan)


def _request(run: RunFolder, command: Command, **changes: Any) -> Request:
    """Return a request with the run's training settings, the command's evaluation settings, and the `changes`."""
    values = command.laid_over(run.read_study(), TRAINING_GROUPS)
    return check_settings(Request, values | {"runs": None, "command": command} | changes)


def _candidates(folders: list[RunFolder], command: Command) -> list[_Candidate]:
    """Return a candidate for each distinct finished run. Refuse runs whose validation NLLs are not comparable."""
    by_digest: dict[str, _Candidate] = {}
    for folder in progress(folders, "Comparing runs", unit="run"):
        method = folder.read_study()["method"]
        if method["name"] == "selected_ensemble":
            continue
        try:
            candidate = _candidate(folder, _request(folder, command, method=method))
        except MissingTraining as error:
            log.warning("left out: %s", error)
            continue
        first = next(iter(by_digest.values()), candidate)
        if candidate.division != first.division:
            raise UserError(
                f"{first.chosen.run} and {folder.path} have other images or splits, "
                "so one may have trained on what the other is validated on"
            )
        if candidate.chosen.method["tune_on"] != first.chosen.method["tune_on"]:
            raise UserError(
                f"{first.chosen.run} and {folder.path} differ in method.tune_on, so their validation NLLs do not "
                "compare: task=evaluate run=… method.tune_on=… changes it"
            )
        by_digest.setdefault(candidate.chosen.digest, candidate)
    return list(by_digest.values())


def _candidate(folder: RunFolder, request: Request) -> _Candidate:
    """Fit a run's own predictor, and score it on that run's validation images."""
    settings, job = reopen_run(folder, request, {"data": request.data.model_dump(mode="json")})
    method = settings.method
    if settings.data.folds:
        raise UserError(f"{folder.path} is cross-validated, and so an ensemble already: leave it out of runs=")
    if not len(job.splits.validation):
        raise UserError(f"{folder.path} has no validation images to be chosen by: audit it with data.calibration=")
    with folder.locked():
        fitted = distributed.rank_zero_first(lambda: method.fit_one(job, method.own(job)))
    chosen = ChosenMember(
        run=folder.path,
        predictor=fitted.info.name,
        method=method.model_dump(mode="json", include=method.evaluation_settings - {"predictors", "calibrators"}),
        digest=fitted.info.digest,
        validation_nll=validation_nll(job, fitted.validation),
    )
    labels = torch.from_numpy(job.splits.validation.labels)
    log_likelihoods = fitted.validation.gather(1, labels[:, None])[:, 0]
    return _Candidate(chosen, log_likelihoods, job.splits.division)
