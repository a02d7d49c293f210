"""`task=train`: training alone."""

from omegaconf import DictConfig

from calib_lightning.tasks.dry_run import dry_run_if_long
from calib_lightning.tasks.jobs import open_job
from calib_lightning.tasks.settings import read_request


def run(config: DictConfig) -> None:
    request = read_request(config)
    with open_job(request) as (request, job, plan):
        dry_run_if_long(request, job, plan)
        request.method.train(job)
