"""`task=train`: training alone."""

from omegaconf import DictConfig

from calib_lightning.tasks.jobs import open_job
from calib_lightning.tasks.settings import read_request


def run(config: DictConfig) -> None:
    request = read_request(config)
    with open_job(request) as (request, job, _):
        request.method.train(job)
