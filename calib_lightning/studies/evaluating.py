"""From trained predictors to their records, bundles and report."""

from dataclasses import replace

from calib_lightning.analysis import renew_thresholds, thresholds_to_ship, wanted_thumbnails
from calib_lightning.base import distributed
from calib_lightning.bundles import save_bundles
from calib_lightning.evaluation import NamedPredictor, Plan, TransferSource, keep_duplicates, keep_mistaken, record
from calib_lightning.methods import fit_references, monitored
from calib_lightning.monitoring import Reference
from calib_lightning.report import publish
from calib_lightning.runs import CLEAN
from calib_lightning.studies.command import Outcome
from calib_lightning.studies.settings import Request
from calib_lightning.training import Job


def evaluate_and_report(request: Request, job: Job, plan: Plan) -> Outcome:
    """Record what is missing of the plan, save the bundles, and write the report."""
    entries, references = with_references(request, job, request.method.entries(job))
    if request.bundles:  # They need the clean images' records for their thresholds, and need not wait for the rest.
        clean = [each for each in plan.eval_sets if each.condition == CLEAN or each.condition.is_split]
        record_predictors(job, entries, replace(plan, eval_sets=clean, attacks=[]))
        save_predictors(request, job, entries, references)
    record_predictors(job, entries, plan)
    report(request, job, plan)
    (own,) = (each.info for each in entries if each.info.file_name == request.method.own(job))
    return Outcome(job.run.path, own.metadata.get("validation_nll"))


def with_references(
    request: Request, job: Job, entries: list[NamedPredictor]
) -> tuple[list[NamedPredictor], dict[str, Reference]]:
    """Returns the predictors with the scores and variants that need statistics for monitoring, and those statistics."""
    references = fit_references(job, entries if request.needs_reference or request.bundles else [])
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
    baselines = (
        TransferSource(each.info.digest, each.predictor) for each in entries if each.info.file_name == job.baseline
    )
    record(entries, replace(plan, transfer_source=plan.transfer_source or next(baselines, None)), job.run.records)


def report(request: Request, job: Job, plan: Plan) -> None:
    if distributed.is_first():
        pictured = wanted_thumbnails(job.run.records) if request.report.images else {}
        keep_mistaken(job.run.records, plan.eval_sets, pictured)
        keep_duplicates(job.run.records, job.splits, request.report.images)
        renew_thresholds(job.run, request.abstention)
        publish(job.run, request.report, request.abstention, advises=not request.command.in_sweep)
