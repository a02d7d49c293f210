"""`task=distill run=DIR`: one network that learns a predictor's probabilities, and is tested beside it."""

from omegaconf import DictConfig

from calib_lightning.base.errors import UserError
from calib_lightning.methods.distilled import distill
from calib_lightning.tasks.evaluate import evaluate_and_report
from calib_lightning.tasks.jobs import open_job
from calib_lightning.tasks.settings import read_request


def run(config: DictConfig) -> None:
    if config.run is None:
        raise UserError("task=distill needs run=, the folder of a trained run")
    request = read_request(config)
    with open_job(request) as (request, job, plan):
        if not len(job.splits.train):
            raise UserError(f"task=distill needs training images, and {request.run} tests a model as it is")
        distill(job, request.method.named(job, request.distill.predictor, "distill.predictor")[0], request.distill)
        evaluate_and_report(request, job, plan)
