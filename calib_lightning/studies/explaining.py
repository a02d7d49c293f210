"""`task=explain`: saliency maps of one of a run's predictors."""

from dataclasses import replace

import numpy as np
import torch

from calib_lightning.analysis import renew_thresholds
from calib_lightning.base import UserError, distributed
from calib_lightning.data import to_unit
from calib_lightning.evaluation import clean_sets, compute_saliency, record_plan
from calib_lightning.methods import add_scores_and_adaptation, fit_references
from calib_lightning.report import publish_run
from calib_lightning.studies.command import Command, Outcome
from calib_lightning.studies.jobs import open_job
from calib_lightning.studies.settings import read_request


def run_explain(command: Command) -> Outcome:
    """Add saliency maps of one of a run's predictors to that run's report."""
    request = read_request(command)
    if request.run is None:
        raise UserError("task=explain needs run=, the folder of a trained run")
    settings = request.explain
    with open_job(request) as (request, job, plan):
        chosen, family = request.method.named(job, settings.predictor, "explain.predictor")
        references = fit_references(job, family) if request.needs_reference else {}
        entries = [
            entry for entry in add_scores_and_adaptation(job, family, references, request.scores) if not entry.adapt
        ]
        record_plan(entries, replace(plan, eval_sets=clean_sets(job.splits), attacks=[]), job.run.records)
        if not distributed.is_first():
            return Outcome(job.run.path)
        images = job.splits.test.first(settings.images)
        pixels = to_unit(images.at_once())
        labels = torch.from_numpy(images.labels).to(images.device)
        arrays = compute_saliency(chosen.predictor, pixels, labels, settings)
        job.run.records.save_saliency(chosen.info, arrays | {"budget": np.array([settings.budget])})
        renew_thresholds(job.run, request.abstention)
        publish_run(job.run, request.report, request.abstention)
    return Outcome(job.run.path)
