"""`task=study`: train, evaluate and report, doing only what is not done yet."""

from omegaconf import DictConfig

from calib_lightning.tasks.dry_run import dry_run_if_long
from calib_lightning.tasks.evaluate import evaluate_and_report
from calib_lightning.tasks.jobs import open_job
from calib_lightning.tasks.settings import read_request


def run(config: DictConfig) -> float | None:
    request = read_request(config)
    with open_job(request) as (request, job, plan):
        dry_run_if_long(request, job, plan)
        request.method.train(job)
        return evaluate_and_report(request, job, plan)
