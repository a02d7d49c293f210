"""The tasks that work on one run: study, train, evaluate, distill and explain. Each does only what is not done yet."""

from dataclasses import replace

import numpy as np
import torch

from calib_lightning.analysis import renew_thresholds
from calib_lightning.base import UserError, distributed
from calib_lightning.data import to_unit
from calib_lightning.evaluation import clean_sets, compute_saliency, record_plan
from calib_lightning.methods import add_scores_and_adaptation, fit_references, train_student
from calib_lightning.report import publish_run
from calib_lightning.studies.command import Command, Outcome
from calib_lightning.studies.dry_run.announce import dry_run_if_long
from calib_lightning.studies.evaluating import evaluate_and_report
from calib_lightning.studies.jobs import open_job
from calib_lightning.studies.settings import read_request


def run_evaluate(command: Command) -> Outcome:
    """Evaluate a trained run, or a model as it is, and write the report."""
    request = read_request(command)
    with open_job(request) as (request, job, plan):
        return evaluate_and_report(request, job, plan)


def run_study(command: Command) -> Outcome:
    """Train, evaluate and write the report."""
    request = read_request(command)
    with open_job(request) as (request, job, plan):
        dry_run_if_long(request, job, plan)
        request.method.train(job)
        return evaluate_and_report(request, job, plan)


def run_train(command: Command) -> Outcome:
    """Train, and evaluate nothing."""
    request = read_request(command)
    with open_job(request) as (request, job, plan):
        dry_run_if_long(request, job, plan)
        request.method.train(job)
    return Outcome(job.run.path)


def run_distill(command: Command) -> Outcome:
    """Train a student on one of a run's predictors, and add it to that run's report."""
    if command.values["run"] is None:
        raise UserError("task=distill needs run=, the folder of a trained run")
    request = read_request(command)
    with open_job(request) as (request, job, plan):
        if not len(job.splits.train):
            raise UserError(f"task=distill needs training images, and {request.run} tests a model as it is")
        teacher, _ = request.method.named(job, request.distill.predictor, "distill.predictor")
        train_student(job, teacher, request.distill)
        evaluate_and_report(request, job, plan)
    return Outcome(job.run.path)


def run_explain(command: Command) -> Outcome:
    """Add saliency maps of one of a run's predictors to that run's report."""
    request = read_request(command)
    if request.run is None:
        raise UserError("task=explain needs run=, the folder of a trained run")
    settings = request.explain
    with open_job(request) as (request, job, plan):
        chosen, family = request.method.named(job, settings.predictor, "explain.predictor")
        references = fit_references(job, family) if request.needs_reference else {}
        entries = [
            entry for entry in add_scores_and_adaptation(job, family, references, request.scores) if not entry.adapt
        ]
        record_plan(entries, replace(plan, eval_sets=clean_sets(job.splits), attacks=[]), job.run.records)
        if not distributed.is_first():
            return Outcome(job.run.path)
        images = job.splits.test.first(settings.images)
        pixels = to_unit(images.at_once())
        labels = torch.from_numpy(images.labels).to(images.device)
        arrays = compute_saliency(chosen.predictor, pixels, labels, settings)
        job.run.records.save_saliency(chosen.info, arrays | {"budget": np.array([settings.budget])})
        renew_thresholds(job.run, request.abstention)
        publish_run(job.run, request.report, request.abstention)
    return Outcome(job.run.path)
