"""The tasks that work on one run: study, train, evaluate and distill. Each does only what is not done yet."""

from calib_lightning.base import UserError
from calib_lightning.methods import train_student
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
        if job.splits.folds:
            raise UserError(f"{request.run} is cross-validated, so no image is left that a student could be judged by")
        teacher, _ = request.method.named(job, request.distill.predictor, "distill.predictor")
        train_student(job, teacher, request.distill)
        evaluate_and_report(request, job, plan)
    return Outcome(job.run.path)
