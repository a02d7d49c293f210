"""`task=explain run=DIR`: saliency maps with their uncertainty, added to the run's report."""

from dataclasses import replace

import numpy as np
import torch
from omegaconf import DictConfig

from calib_lightning.analysis.guarantees import renew_thresholds
from calib_lightning.base.errors import UserError
from calib_lightning.data.images import to_unit
from calib_lightning.evaluation.conditions import clean_sets
from calib_lightning.evaluation.record import record
from calib_lightning.explain.saliency import saliency
from calib_lightning.methods.monitored import fit_references, monitored
from calib_lightning.report.publish import publish
from calib_lightning.runtime import distributed
from calib_lightning.tasks.jobs import open_job
from calib_lightning.tasks.settings import read_request


def run(config: DictConfig) -> None:
    request = read_request(config)
    if request.run is None:
        raise UserError("task=explain needs run=, the folder of a trained run")
    settings = request.explain
    with open_job(request) as (request, job, plan):
        chosen, family = request.method.named(job, settings.predictor, "explain.predictor")
        references = fit_references(job, family) if request.needs_reference else {}
        entries = [each for each in monitored(job, family, references, request.scores) if not each.adapt]
        record(entries, replace(plan, eval_sets=clean_sets(job.splits), attacks=[]), job.run.records)
        if not distributed.is_first():
            return
        images = job.splits.test.first(settings.images)
        pixels, labels = to_unit(images.at_once()), torch.from_numpy(images.labels).to(images.device)
        arrays = saliency(chosen.predictor, pixels, labels, settings)
        job.run.records.save_saliency(chosen.info, arrays | {"budget": np.array([settings.budget])})
        renew_thresholds(job.run, request.abstention)
        publish(job.run, request.report, request.abstention)
