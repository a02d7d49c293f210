"""From trained predictors to their records, bundles and report."""

from dataclasses import replace
from itertools import chain

from calib_lightning.analysis import custom_metric_names, labelled_records, measure_custom_metrics, thresholds_to_ship
from calib_lightning.base import distributed, function_from_target
from calib_lightning.bundles import save_bundles
from calib_lightning.contracts import Metric
from calib_lightning.evaluation import (
    EvaluationPlan,
    NamedPredictor,
    TransferSource,
    record_plan,
)
from calib_lightning.methods import add_scores_and_adaptation, fit_references
from calib_lightning.monitoring import Reference
from calib_lightning.runs import CLEAN
from calib_lightning.studies.arguments import resolve_metric_functions
from calib_lightning.studies.command import Outcome
from calib_lightning.studies.finishing import report_with_images
from calib_lightning.studies.settings import Request
from calib_lightning.training import Job


def evaluate_and_report(request: Request, job: Job, plan: EvaluationPlan) -> Outcome:
    """Record what is missing of the plan, save the bundles, and write the report."""
    entries, references = with_monitoring_references(request, job, request.method.entries(job))
    if request.bundles:  # They need the clean images' records for their thresholds, and need not wait for the rest.
        clean = [eval_set for eval_set in plan.eval_sets if eval_set.condition == CLEAN or eval_set.condition.is_split]
        record_predictors(job, entries, replace(plan, eval_sets=clean, attacks=[]))
        save_predictors(request, job, entries, references)
    record_predictors(job, entries, plan)
    if distributed.is_first() and (request.metrics or custom_metric_names(job.run.records)):
        records = job.run.records
        labelled = chain.from_iterable(labelled_records(records, info) for info in records.predictors())
        measure_custom_metrics(records, labelled, custom_metrics(request, job), request.report.resamples)
    write_run_report(request, job, plan)
    (main_predictor,) = (entry.info for entry in entries if entry.info.file_name == request.method.own(job))
    return Outcome(job.run.path, main_predictor.metadata.get("validation_nll"))


def custom_metrics(request: Request, job: Job) -> dict[str, Metric]:
    """Return the metrics of `+metrics.NAME._target_=`, as functions of NumPy arrays."""
    functions = {
        name: function_from_target(metric.config, f"metrics.{name}") for name, metric in request.metrics.items()
    }
    return resolve_metric_functions(functions, len(job.splits.classes))


def with_monitoring_references(
    request: Request, job: Job, entries: list[NamedPredictor]
) -> tuple[list[NamedPredictor], dict[str, Reference]]:
    """Fit the monitoring statistics, if the request needs them.

    Returns:
        The predictors, now with the scores and variants that use those statistics, and the statistics.
    """
    references = fit_references(job, entries if request.needs_reference or request.bundles else [])
    return list(add_scores_and_adaptation(job, entries, references, request.scores)), references


def save_predictors(
    request: Request, job: Job, entries: list[NamedPredictor], references: dict[str, Reference]
) -> None:
    """Save a bundle of each predictor but the adapted variants, on the first rank."""
    if distributed.is_first():
        predictors = [(entry.info, entry.predictor) for entry in entries if not entry.adapt]
        splits = job.splits
        thresholds = thresholds_to_ship(job.run.records, request.abstention)
        save_bundles(
            job.run.bundles,
            predictors,
            splits.test.preprocessing,
            splits.classes,
            references,
            splits.train.contents,
            thresholds,
        )


def record_predictors(job: Job, entries: list[NamedPredictor], plan: EvaluationPlan) -> None:
    """Record what is missing of the plan. Transfer attacks are made on the run's baseline, unless it names a source."""
    baselines = (
        TransferSource(entry.info.digest, entry.predictor) for entry in entries if entry.info.file_name == job.baseline
    )
    transfer_source = plan.transfer_source or next(baselines, None)
    record_plan(entries, replace(plan, transfer_source=transfer_source), job.run.records)


def write_run_report(request: Request, job: Job, plan: EvaluationPlan) -> None:
    """Write the run's report, on the first rank."""
    if distributed.is_first():
        advises = not request.command.in_sweep
        report_with_images(job.run, job.splits, plan, request.report, request.abstention, advises)
