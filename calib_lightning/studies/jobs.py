"""Turning a request into a job in a locked run folder, with every check that can come before the work."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from calib_lightning.base import TARGET, UserError, csv_bytes, distributed, log, target_label
from calib_lightning.data import Splits
from calib_lightning.evaluation import EvaluationPlan, switch_to_test_set
from calib_lightning.methods import Pretrained, SelectedEnsemble, check_custom_scores
from calib_lightning.runs import IMAGES_KEY, ReportSubject, RunFolder
from calib_lightning.studies.assembly import assemble_job, prepare_trainers_and_splits, was_pretrained_on_holdout
from calib_lightning.studies.evaluating import custom_metrics
from calib_lightning.studies.holdout import (
    announce_holdout,
    class_weights,
    decision_before_training,
    holdout_setting_name,
    with_sized_holdout,
)
from calib_lightning.studies.identity import RunIdentity, default_run_name
from calib_lightning.studies.plan import make_plan
from calib_lightning.studies.settings import Request
from calib_lightning.studies.trust import remember_trusted_code
from calib_lightning.studies.upgrade import find_runs_with_earlier_defaults, keep_trained_heads, list_kept_defaults
from calib_lightning.tracking import track_job
from calib_lightning.training import Job


def build_checked_job(request: Request) -> tuple[Request, Job, EvaluationPlan, RunIdentity]:
    """Check a request and build its job, without writing anything.

    Returns:
        The request with what its folder remembers, the job, the plan of its evaluation, and the run's identity.
    """
    request = _as_it_was_begun(request)
    named_run = _named_folder(request)
    trainers, splits = prepare_trainers_and_splits(request, named_run, request.trains and request.run is None)
    if request.data.holdout == "auto" and request.run is None and not request.data.folds:
        likely_run = named_run or RunFolder(_parent_folder(request) / default_run_name(request, splits))
        if (resized := with_sized_holdout(request, splits, likely_run)) is not request:
            request = resized
            trainers, splits = prepare_trainers_and_splits(request, named_run)
    distributed.require_same((request.training_settings(), splits.training_fingerprint), "settings or images")
    job = assemble_job(request, RunFolder(request.run or _parent_folder(request)), trainers, splits, request.trains)
    identity = RunIdentity(request, job)
    run = RunFolder(distributed.broadcast(_choose_folder(identity)))
    identity.require(run)
    run.refuse_users_files()
    request = _keeping_images_private(request, run)
    job = replace(job, run=run)
    keep_trained_heads(request, job)
    plan = make_plan(request, job)
    distributed.require_same([(eval_set.condition, eval_set.inputs) for eval_set in plan.eval_sets], "test images")
    request.method.check(min(job.folds(), key=lambda fold_job: len(fold_job.splits.train)))
    check_custom_scores(job, request.abstention.score if request.bundles else None)
    custom_metrics(request, job)  # It tries each on made-up rows.
    decision_before_training(request, splits)  # It refuses settings that do not fit the classes.
    if request.trains and request.run is None:  # A stored run builds them only if something is left to train.
        job.check_custom_parts()
    return request, job, plan, identity


@contextmanager
def open_job(request: Request) -> Iterator[tuple[Request, Job, EvaluationPlan]]:
    """Yield the checked request, its job and its plan, while the run folder is locked and the logger follows it."""
    with track_job(
        request.logger, request.task, request.stored(), _parent_folder(request), request.command.in_sweep
    ) as tracker:
        request, job, plan, identity = build_checked_job(request)
        job = replace(job, on_epoch=tracker.log_epochs)
        with job.run.locked():
            distributed.rank_zero_first(lambda: _begin_run(request, identity, job))
            with tracker.following(job.run):
                yield request, job, plan


def describe_run(request: Request, job: Job, warnings: list[str]) -> None:
    """Write what a report needs to know of the run, beside its records."""
    switch_to_test_set(job.run.records, job.splits)
    job.run.records.describe(replace(_about(request, job.splits), warnings=warnings))


def _begin_run(request: Request, identity: RunIdentity, job: Job) -> None:
    """Write the run's config, description and splits, and announce it. Other ranks only check that they see it."""
    run = job.run
    splits = job.splits
    if not distributed.is_first():
        if not run.config.exists():
            raise UserError(
                f"rank {distributed.rank()} cannot see {run.path}: put out= on a file system that all nodes share"
            )
        return
    identity.require(run)  # Another job may have claimed the folder while this one waited.
    run.write_config(request.stored() | {IMAGES_KEY: splits.training_fingerprint})
    is_all_typed = request.run is None and request.task != "ensemble"  # No setting comes from a stored run.
    remember_trusted_code(run.read_study(), trains=request.trains or is_all_typed)
    warnings = [*job.warnings, *identity.note(run)]
    describe_run(request, job, warnings)
    run.files.offer(run.splits.name, csv_bytes(splits.table()))
    log.info("%s", splits.description)
    for warning in warnings:
        log.warning("%s", warning)
    if len(splits.holdout) and not was_pretrained_on_holdout(request, splits):
        announce_holdout(request, splits)
    log.info("Run folder: %s", run.path)


def _about(request: Request, splits: Splits) -> ReportSubject:
    """Return the title, description and training recipe that the run's report shows."""
    method = request.method
    subject = getattr(request.model, "name", request.model.label)
    training = f"{request.trainer.max_epochs} epochs, seed {request.seed}. "
    if isinstance(method, SelectedEnsemble):
        subject = f"an ensemble of {len(method.runs)} runs"
    is_trained_here = not isinstance(method, SelectedEnsemble | Pretrained)
    if not is_trained_here:
        training = ""
    data = request.data
    holdout_setting = holdout_setting_name(request)
    data_name = data.root.name if data.root and data.name == "csv" else data.name
    title = f"Calibration of {subject} on {target_label(data.loader[TARGET]) if data.loader else data_name}"
    if data.label_column:
        title += f", labelled by {data.label_column!r}"
    settings = request.training_settings()
    recipe = {key: value for key, value in settings.items() if key != "seed" and not key.startswith("method.")}
    if request.speed.eval_precision:
        recipe["speed.eval_precision"] = request.speed.eval_precision
    about = ReportSubject(
        title, training + splits.description, splits.classes, holdout_setting, splits.test.preprocessing.shape, recipe
    )
    about = replace(
        about,
        training_counts=np.bincount(splits.train.labels, minlength=len(splits.classes)).tolist(),
        class_weights=class_weights(request, splits),
        decision=request.decision.model_dump(exclude_defaults=True),
        folds=request.data.folds or 0,
        tests_out_of_fold=splits.tests_out_of_fold,
        could_cross_validate=is_trained_here and not data.is_audit and not data.folds,
        was_pretrained_on_holdout=was_pretrained_on_holdout(request, splits),
    )
    return replace(about, classes_setting="data.classes") if isinstance(method, Pretrained) else about


def _keeping_images_private(request: Request, run: RunFolder) -> Request:
    """Return the request with `report.images` off, if the stored run has it off and the command does not set it."""
    if (
        "report.images" in request.command.typed
        or not run.config.exists()
        or run.read_config().get("report", {}).get("images", True)
    ):
        return request
    return request.model_copy(update={"report": request.report.model_copy(update={"images": False})})


def _named_folder(request: Request) -> RunFolder | None:
    """Return the folder that `run=` or `out=` names, or None if the folder is to be named for the run's settings."""
    path = request.run or (None if request.command.in_sweep else request.out)
    return RunFolder(path) if path else None


def _as_it_was_begun(request: Request) -> Request:
    """Return the request with an earlier release's defaults, if that release began the run that it asks for."""
    if request.run is not None:
        return request
    named = _named_folder(request)
    folders = [named.path] if named else sorted(_parent_folder(request).glob(f"{request.data.name}-*/"))
    for run, earlier in find_runs_with_earlier_defaults(request, folders):
        if named or run.path.name.startswith(default_run_name(earlier, prepare_trainers_and_splits(earlier, run)[1])):
            if kept := list_kept_defaults(request, earlier):
                log.warning(
                    "%s was begun under earlier defaults, and keeps them: %s. "
                    "For today's safer ones, choose another out=",
                    run.path,
                    " ".join(kept),
                )
            return earlier
    return request


def _choose_folder(identity: RunIdentity) -> Path:
    """Return the folder that the command names, or else one that is named for the run's settings and images."""
    request = identity.request
    if named := _named_folder(request):
        return named.path
    names = identity.default_names()
    folder = _parent_folder(request) / next(names)
    if identity.differences(RunFolder(folder)):  # Another run has the usual name.
        folder = _parent_folder(request) / next(names)
    return folder


def _parent_folder(request: Request) -> Path:
    """Return the folder in which runs with default names are made."""
    return request.out or Path("outputs").absolute()
