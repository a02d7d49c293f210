"""`task=evaluate`: a trained `run=`, or else the given model as it is, under the given evaluation settings."""

from dataclasses import replace

from omegaconf import DictConfig

from calib_lightning.analysis.guarantees import renew_thresholds, thresholds_to_ship
from calib_lightning.bundles.save import predates_references, save_bundles
from calib_lightning.evaluation.attacker import Source
from calib_lightning.evaluation.duplicates import keep_duplicates
from calib_lightning.evaluation.mistaken import keep_mistaken
from calib_lightning.evaluation.plan import NamedPredictor, Plan
from calib_lightning.evaluation.record import record
from calib_lightning.methods.monitored import fit_references, monitored
from calib_lightning.monitoring.reference import Reference
from calib_lightning.report.mistakes import wanted_thumbnails
from calib_lightning.report.publish import publish
from calib_lightning.runtime import distributed
from calib_lightning.store.conditions import CLEAN
from calib_lightning.tasks.invocation import in_sweep
from calib_lightning.tasks.jobs import open_job
from calib_lightning.tasks.settings import Request, read_request
from calib_lightning.training.job import Job


def run(config: DictConfig) -> float | None:
    request = read_request(config)
    with open_job(request) as (request, job, plan):
        return evaluate_and_report(request, job, plan)


def evaluate_and_report(request: Request, job: Job, plan: Plan) -> float | None:
    """Returns the validation NLL of the run's own predictor, which is what a Hydra sweeper minimises."""
    entries, references = with_references(request, job, request.method.entries(job))
    if request.bundles:  # They need the clean images' records for their thresholds, and need not wait for the rest.
        clean = [each for each in plan.eval_sets if each.condition == CLEAN or each.condition.is_split]
        record_predictors(job, entries, replace(plan, eval_sets=clean, attacks=[]))
        save_predictors(request, job, entries, references)
    record_predictors(job, entries, plan)
    report(request, job, plan)
    (own,) = (each.info for each in entries if each.info.file_name == request.method.own(job))
    return own.metadata.get("validation_nll")


def with_references(
    request: Request, job: Job, entries: list[NamedPredictor]
) -> tuple[list[NamedPredictor], dict[str, Reference]]:
    """Returns the predictors with the scores and variants that need statistics for monitoring, and those statistics."""
    references = fit_references(job, _needing_references(request, job, entries))
    return list(monitored(job, entries, references, request.scores)), references


def save_predictors(
    request: Request, job: Job, entries: list[NamedPredictor], references: dict[str, Reference]
) -> None:
    if distributed.is_first():
        predictors = [(entry.info, entry.predictor) for entry in entries if not entry.adapt]
        splits, thresholds = job.splits, thresholds_to_ship(job.run.records, request.abstention)
        save_bundles(
            job.run.bundles,
            predictors,
            splits.test.preprocessing,
            splits.classes,
            references,
            splits.train.contents,
            thresholds,
        )


def record_predictors(job: Job, entries: list[NamedPredictor], plan: Plan) -> None:
    """Unless the plan names another source for transfer attacks, they are made on the run's baseline."""
    baselines = (Source(each.info.digest, each.predictor) for each in entries if each.info.file_name == job.baseline)
    record(entries, replace(plan, transfer_source=plan.transfer_source or next(baselines, None)), job.run.records)


def report(request: Request, job: Job, plan: Plan) -> None:
    if distributed.is_first():
        pictured = wanted_thumbnails(job.run.records) if request.report.images else {}
        keep_mistaken(job.run.records, plan.eval_sets, pictured)
        keep_duplicates(job.run.records, job.splits, request.report.images)
        renew_thresholds(job.run, request.abstention)
        publish(job.run, request.report, request.abstention, advises=not in_sweep())


def _needing_references(request: Request, job: Job, entries: list[NamedPredictor]) -> list[NamedPredictor]:
    """A finished study that is run again computes nothing, so its older bundles get theirs from task=evaluate."""
    if request.needs_reference or (request.bundles and request.task != "study"):
        return entries
    keys = {
        each.info.key for each in entries if request.bundles and not predates_references(job.run.bundles, each.info)
    }
    return [each for each in entries if each.info.key in keys]
