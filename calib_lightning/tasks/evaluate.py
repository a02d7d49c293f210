"""`task=evaluate run=DIR`: a trained run under the given evaluation settings."""

from omegaconf import DictConfig

from calib_lightning._errors import UserError
from calib_lightning.evaluation.conditions import Trial
from calib_lightning.evaluation.evaluate import evaluate
from calib_lightning.report.publish import publish
from calib_lightning.tasks.jobs import open_job
from calib_lightning.tasks.settings import Request, read_request
from calib_lightning.training.job import Job


def run(config: DictConfig) -> None:
    request = read_request(config)
    if request.run is None:
        raise UserError("task=evaluate needs run=, the folder of a trained run")
    with open_job(request) as (job, trials):
        evaluate_and_report(request, job, trials)


def evaluate_and_report(request: Request, job: Job, trials: list[Trial]) -> None:
    entries = list(request.method.entries(job))
    evaluate(entries, trials, job.run.records, job.data.eval_batch_size)
    publish(job.run, request.report)
