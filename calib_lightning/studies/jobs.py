"""From a request to a job in a locked run folder, with every check that can come before the work."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from calib_lightning.analysis import announce_best_risk
from calib_lightning.base import UserError, csv_bytes, distributed, log
from calib_lightning.data import Splits
from calib_lightning.evaluation import Plan, turn_to_test_set
from calib_lightning.methods import Pretrained, SelectedEnsemble
from calib_lightning.runs import IMAGES_KEY, About, RunFolder
from calib_lightning.studies.assembly import assemble, keep_trained_heads, prepare
from calib_lightning.studies.identity import RunIdentity, usual_name
from calib_lightning.studies.plan import make_plan
from calib_lightning.studies.settings import Request
from calib_lightning.studies.trust import trust
from calib_lightning.studies.upgrade import earlier_readings, kept_defaults
from calib_lightning.tracking import tracked
from calib_lightning.training import Job


def checked_job(request: Request) -> tuple[Request, Job, Plan, RunIdentity]:
    """Returns the request with what its folder remembers, the job, and what to evaluate it under. It writes nothing."""
    request, named = _as_it_was_begun(request), _named_folder(request)
    trainers, splits = prepare(request, named, request.trains and request.run is None)
    if (sized := _with_stored_holdout(request, splits)) is not request:
        request, (trainers, splits) = sized, prepare(sized, named)
    distributed.require_same((request.training_settings(), splits.training_fingerprint), "settings or images")
    job = assemble(request, RunFolder(request.run or _parent(request)), trainers, splits, request.trains)
    identity = RunIdentity(request, job)
    run = RunFolder(distributed.broadcast(_folder(identity)))
    identity.require(run)
    run.refuse_users_files()
    request, job = _keeping_images_private(request, run), replace(job, run=run)
    keep_trained_heads(request, job)
    plan = make_plan(request, job)
    distributed.require_same([(eval_set.condition, eval_set.inputs) for eval_set in plan.eval_sets], "test images")
    request.method.check(job)
    if request.trains and request.run is None:  # A stored run's are built only if something is left to train.
        job.check_custom_parts()
    return request, job, plan, identity


@contextmanager
def open_job(request: Request) -> Iterator[tuple[Request, Job, Plan]]:
    """Yields what `checked_job` does, while the run folder is locked and the logger follows the work."""
    with tracked(request.logger, request.task, request.stored(), _parent(request), request.command.in_sweep) as tracker:
        request, job, plan, identity = checked_job(request)
        job = replace(job, on_epoch=tracker.log_epochs)
        with job.run.locked():
            distributed.rank_zero_first(lambda: _begin(request, identity, job))
            with tracker.following(job.run):
                yield request, job, plan


def describe_run(request: Request, job: Job, warnings: list[str]) -> None:
    """Writes what a report needs to know of the run, beside its records."""
    turn_to_test_set(job.run.records, job.splits)
    job.run.records.describe(replace(_about(request, job.splits), warnings=warnings))


def _begin(request: Request, identity: RunIdentity, job: Job) -> None:
    run, splits = job.run, job.splits
    if not distributed.is_first():
        if not run.config.exists():
            raise UserError(
                f"rank {distributed.rank()} cannot see {run.path}: put out= on a file system that all nodes share"
            )
        return
    identity.require(run)  # Another job may have claimed the folder while this one waited.
    run.write_config(request.stored() | {IMAGES_KEY: splits.training_fingerprint})
    typed_whole = request.run is None and request.task != "ensemble"
    trust(run.read_study(), trains=request.trains or typed_whole)
    warnings = [*job.warnings, *identity.note(run)]
    describe_run(request, job, warnings)
    run.files.offer(run.splits.name, csv_bytes(splits.table()))
    log.info("%s", splits.description)
    for warning in warnings:
        log.warning("%s", warning)
    if len(holdout := splits.holdout):
        remedy = f"raise {_holdout_setting(request)}"
        announce_best_risk(holdout.independent, holdout.groups is not None, request.abstention, remedy)
    log.info("Run folder: %s", run.path)


def _about(request: Request, splits: Splits) -> About:
    method, subject = request.method, getattr(request.model, "name", request.model.label)
    training = f"{request.trainer.max_epochs} epochs, seed {request.seed}. "
    if isinstance(method, SelectedEnsemble):
        subject = f"an ensemble of {len(method.runs)} runs"
    if isinstance(method, SelectedEnsemble | Pretrained):
        training = ""
    data, setting = request.data, _holdout_setting(request)
    title = f"Calibration of {subject} on {data.root.name if data.root and data.name == 'csv' else data.name}"
    own = request.training_settings().items()
    recipe = {key: value for key, value in own if key != "seed" and not key.startswith("method.")}
    if request.speed.eval_precision:
        recipe["speed.eval_precision"] = request.speed.eval_precision
    about = About(
        title, training + splits.description, splits.classes, setting, splits.test.preprocessing.shape, recipe
    )
    about = replace(about, training_counts=np.bincount(splits.train.labels, minlength=len(splits.classes)).tolist())
    return replace(about, classes_setting="data.classes") if isinstance(method, Pretrained) else about


def _holdout_setting(request: Request) -> str:
    return "data.calibration" if request.data.is_audit else "data.holdout"


def _keeping_images_private(request: Request, run: RunFolder) -> Request:
    """A run that left its images out keeps to that until they are asked for, also when its command is typed again."""
    if (
        "report.images" in request.command.typed
        or not run.config.exists()
        or run.read_config().get("report", {}).get("images", True)
    ):
        return request
    return request.model_copy(update={"report": request.report.model_copy(update={"images": False})})


def _named_folder(request: Request) -> RunFolder | None:
    """Returns the run's folder, unless that takes its name from the settings and the images."""
    path = request.run or (None if request.command.in_sweep else request.out)
    return RunFolder(path) if path else None


def _as_it_was_begun(request: Request) -> Request:
    """Returns the request with the defaults of an earlier release, if that began the run which the command asks for."""
    if request.run is not None:
        return request
    named = _named_folder(request)
    folders = [named.path] if named else sorted(_parent(request).glob(f"{request.data.name}-*/"))
    for run, earlier in earlier_readings(request, folders):
        kept = kept_defaults(request, earlier)
        if kept and (named or run.path.name.startswith(usual_name(earlier, prepare(earlier, run)[1]))):
            log.warning(
                "%s was begun under earlier defaults, and keeps them: %s. For today's safer ones, choose another out=",
                run.path,
                " ".join(kept),
            )
            return earlier
    return request


def _with_stored_holdout(request: Request, splits: Splits) -> Request:
    """`data.holdout=auto` keeps the size that it has in the run's folder, whatever the risk is now."""
    if request.data.holdout != "auto" or request.run is not None:
        return request
    run = _named_folder(request) or RunFolder(_parent(request) / usual_name(request, splits))
    sizes = run.read_study()["data"].get("holdout_range") if run.has_something_to_lose() else None
    if sizes is None or tuple(sizes) == request.data.holdout_range:
        return request
    return request.model_copy(update={"data": request.data.model_copy(update={"holdout_range": tuple(sizes)})})


def _folder(identity: RunIdentity) -> Path:
    request = identity.request
    if named := _named_folder(request):
        return named.path
    names = identity.default_names()
    usual = _parent(request) / next(names)
    return _parent(request) / next(names) if identity.differences(RunFolder(usual)) else usual


def _parent(request: Request) -> Path:
    return request.out or Path("outputs").absolute()
