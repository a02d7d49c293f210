"""`task=explain`: saliency maps of one of a run's predictors."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from calib_lightning.analysis import renew_thresholds
from calib_lightning.base import UserError, distributed, log, progress
from calib_lightning.data import (
    DataSettings,
    FileSource,
    Images,
    ImageTable,
    Source,
    Splits,
    images_under,
    load_like,
    read_labelled,
    testing_part,
    to_unit,
)
from calib_lightning.evaluation import (
    InferenceSettings,
    chunk_size,
    clean_sets,
    compute_saliency,
    order_by_worst_mistake,
    predict_chunks,
    record_plan,
)
from calib_lightning.methods import add_scores_and_adaptation, fit_references
from calib_lightning.predictors import Predictor
from calib_lightning.report import publish_run
from calib_lightning.runs import CLEAN
from calib_lightning.studies.command import Command, Outcome
from calib_lightning.studies.jobs import open_job
from calib_lightning.studies.settings import read_request
from calib_lightning.tables import is_table_name, match_names


def run_explain(command: Command) -> Outcome:
    """Add saliency maps to a run's report, of a predictor's worst mistakes on `input=` or else on the test images."""
    request = read_request(command)
    if request.run is None:
        raise UserError("task=explain needs run=, the folder of a trained run")
    if request.input is not None and not request.input.exists():
        raise UserError(f"input={request.input} does not exist")
    if not request.report.images:
        log.warning("The maps show images, so the report leaves them out: report.images=true puts them in")
    settings = request.explain
    with open_job(request) as (request, job, plan):
        given = _read_input(request.input, request.data, job.splits) if request.input else None
        chosen, family = request.method.named(job, settings.predictor, "explain.predictor")
        references = fit_references(job, family) if request.needs_reference else {}
        entries = [
            entry for entry in add_scores_and_adaptation(job, family, references, request.scores) if not entry.adapt
        ]
        record_plan(entries, replace(plan, eval_sets=clean_sets(job.splits), attacks=[]), job.run.records)
        if not distributed.is_first():
            return Outcome(job.run.path)
        if given is None:
            record = job.run.records.load(chosen.info, CLEAN)
            images = replace(job.splits.test, rows=record.ids)
            log_probs = record.log_probs
        else:
            images = given
            log_probs = _predict(chosen.predictor, images, job.inference)
        worst = order_by_worst_mistake(log_probs, images.labels)[: settings.images]
        if len(worst) < len(images):
            log.info(
                "Mapping %d of %s images (explain.images): the most confident mistakes, then the least sure answers.",
                len(worst),
                f"{len(images):,}",
            )
        images = replace(images, rows=images.rows[worst])
        labels = torch.from_numpy(images.labels).to(images.device)
        arrays = compute_saliency(chosen.predictor, to_unit(images.at_once()), labels, settings)
        arrays |= {"budget": np.array([settings.budget]), "names": _encode_names(images)}
        job.run.records.save_saliency(chosen.info, arrays)
        renew_thresholds(job.run, request.abstention)
        publish_run(job.run, request.report, request.abstention)
    return Outcome(job.run.path)


def _read_input(path: Path, data: DataSettings, splits: Splits) -> Images:
    """Read an image, a folder or a table as the test images were. The label is −1 where no known class is given."""
    classes = splits.classes
    if path.is_file() and is_table_name(path.name):
        columns = replace(data.columns, are_inherited=True, split=False, group=False, slices=())
        source = _read_table(replace(data.table(path), columns=columns, classes=classes), classes)
    else:
        root, files = (path, images_under(path)) if path.is_dir() else (path.parent, [path.name])
        if not files:
            raise UserError(f"found no images in {path}")
        labels = match_names([(root / file).parent.name for file in files], classes)
        source = FileSource(np.array(labels), classes, root, files)
    images, warnings = load_like(
        splits.test, source, np.arange(len(source.labels)), data.pixel_range, data.skip_damaged
    )
    for warning in warnings:
        log.warning("%s", warning)
    return replace(images, resident_bytes=0)


def _read_table(table: ImageTable, classes: list[str]) -> Source:
    """Read a table's images, with their labels if it has usable ones."""
    try:
        return read_labelled(table, classes, ("test", "validation", "train"), 0, "input").source
    except UserError as error:
        source = testing_part(replace(table, has_labels=False).read())  # This refuses any other fault.
        log.info("Going on with no labels. To show them: %s", error)
        return replace(source, labels=np.full(len(source.labels), -1))


def _predict(predictor: Predictor, images: Images, inference: InferenceSettings) -> np.ndarray:
    """Return the log-probabilities [N, K] of the images."""
    chunks = map(to_unit, images.batches(chunk_size(images)))
    with progress(None, "Predicting", total=len(images) * predictor.passes, unit="pass") as bar:
        (prediction,) = predict_chunks([predictor], chunks, inference, bar)
    return prediction.log_probs.numpy()


def _encode_names(images: Images) -> np.ndarray:
    """Return the images' file names, or else their rows, as UTF-8 [N, bytes] that is padded with zeros."""
    source = images.source
    texts = [Path(source.name(row)).name if isinstance(source, FileSource) else f"row {row}" for row in images.rows]
    names = np.array([text.encode() for text in texts])
    return names.view(np.uint8).reshape(len(names), -1)
