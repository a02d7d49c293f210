"""`task=evaluate run=DIR`: a trained run under the given evaluation settings."""

from omegaconf import DictConfig

from calib_lightning._errors import UserError
from calib_lightning.evaluation.attacked import evaluate_attacks
from calib_lightning.evaluation.attacker import Source
from calib_lightning.evaluation.evaluate import evaluate
from calib_lightning.report.publish import publish
from calib_lightning.tasks.jobs import Plan, open_job
from calib_lightning.tasks.settings import Request, read_request
from calib_lightning.training.job import Job


def run(config: DictConfig) -> float:
    request = read_request(config)
    if request.run is None:
        raise UserError("task=evaluate needs run=, the folder of a trained run")
    with open_job(request) as (job, plan):
        return evaluate_and_report(request, job, plan)


def evaluate_and_report(request: Request, job: Job, plan: Plan) -> float:
    """Returns the validation NLL of the run's own predictor, which is what a Hydra sweeper minimises."""
    entries = list(request.method.entries(job))
    records, batch_size = job.run.records, job.data.eval_batch_size
    evaluate(entries, plan.trials, records, batch_size)
    baselines = (Source(each.info.digest, each.predictor) for each in entries if each.info.name == job.optimizer.name)
    evaluate_attacks(
        entries, request.attack, job.splits.test, records, batch_size, plan.transfer_source or next(baselines, None)
    )
    publish(job.run, request.report, request.abstention)
    return next(each.info.facts["validation_nll"] for each in entries if each.info.name == request.method.own(job))
