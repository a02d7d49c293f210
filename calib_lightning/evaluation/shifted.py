"""Records of images that are the same for every predictor: clean, shifted or from another data set."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor
from tqdm import tqdm

from calib_lightning.base import Stopwatch, UserError, distributed, log, progress, quote_names, resolve_precision
from calib_lightning.data import Images, to_bytes, to_unit
from calib_lightning.evaluation.conditions import EvaluationSet
from calib_lightning.evaluation.features import network_inputs
from calib_lightning.evaluation.folds import join_folds, split_by_fold
from calib_lightning.evaluation.inference import InferenceSettings, count_passes, predict_chunks
from calib_lightning.evaluation.plan import NamedPredictor
from calib_lightning.models import are_features, shared_backbone
from calib_lightning.predictors import Predictor
from calib_lightning.runs import CLEAN, HOLDOUT, Condition, PredictorInfo, Record, Records, add_timing


def record_sets(
    entries: Sequence[NamedPredictor],
    eval_sets: Sequence[EvaluationSet],
    records: Records,
    inference: InferenceSettings,
) -> None:
    """Record each predictor on every set that it lacks. The first set must be the clean one.

    Each condition is saved as it finishes, and only one is in memory at a time.
    """
    kept: set[str] = set()  # Shifts whose stored records are of more images, and so stay.

    def is_done(entry: NamedPredictor, eval_set: EvaluationSet) -> bool:
        condition = eval_set.condition
        if records.has(entry.info, condition, eval_set.inputs, entry.predictor.scores):
            return True
        is_of_the_test_images = condition == CLEAN or condition.source in ("generated", "published")
        if is_of_the_test_images and records.has_more(entry.info, condition, eval_set.size):
            kept.add(condition.shift)
            return True
        return False

    done = distributed.broadcast([[is_done(entry, eval_set) for entry in entries] for eval_set in eval_sets])
    warn_of_kept_records(kept)
    work = []  # Each set, with the predictors that still need a record of it.
    passes = 0
    for eval_set, done_by_entry in zip(eval_sets, done, strict=True):
        waiting = [
            entry
            for entry, has_record in zip(entries, done_by_entry, strict=True)
            if not has_record and entry.answers_on(eval_set.condition)
        ]
        work.append((eval_set, waiting))
        images_on_this_rank = len(range(eval_set.size)[distributed.shard(eval_set.size)])
        is_cross_validated = bool(waiting and waiting[0].folds)
        answering = next(split_by_fold(waiting, eval_set.load()))[0] if is_cross_validated else waiting
        passes += images_on_this_rank * _passes_per_image(answering)
    stopwatch = Stopwatch()
    with progress(None, "Evaluating", total=passes, unit="pass", unit_scale=True) as bar:
        for eval_set, waiting in work:
            if waiting:
                bar.set_postfix_str(eval_set.condition.key, refresh=False)
                shards = _evaluate_shard(waiting, eval_set, records, inference, bar)
                gather_and_save(records, [entry.info for entry in waiting], shards)
                add_timing(records, timing_stage(eval_set.condition), stopwatch.lap())
            if eval_set is eval_sets[0]:  # From here on, a report can be made of an evaluation that was cut short.
                records.register([entry.info for entry in entries])


def gather_and_save(records: Records, predictors: list[PredictorInfo], shards: list[Record]) -> None:
    """Gather every rank's part of each predictor's record, and save the whole on the first rank.

    `shards` has this rank's rows for each of `predictors`, or is empty if the rank had no image.
    """
    by_rank = [rank_shards for rank_shards in distributed.gather(shards) if rank_shards]
    for predictor, parts in zip(predictors, zip(*by_rank, strict=True), strict=False):
        records.save(predictor, Record.concatenate(parts))


def warn_of_kept_records(names: set[str]) -> None:
    """Warn that these shifts or attacks were not run again, since their stored records are of more images."""
    if names:
        log.warning(
            "%s: the stored results are of more images, so they stay. Use a copy of the run for fewer",
            quote_names(sorted(names), 4),
        )


def timing_stage(condition: Condition) -> str:
    """Return the name of the row of `timings.csv` that the condition counts towards."""
    if condition.is_test_set:
        return "test sets"
    if condition.is_outlier:
        return "outliers"
    if condition.severity or condition.is_custom:
        return "corruptions"
    return "clean"


def _evaluate_shard(
    entries: Sequence[NamedPredictor],
    eval_set: EvaluationSet,
    records: Records,
    inference: InferenceSettings,
    bar: tqdm,
) -> list[Record]:
    """Return each predictor's record of this rank's share of the set, or none if that has no image."""
    images = eval_set.load().shard()
    by_fold = [
        list(_evaluate(answering, eval_set, part, records, inference, bar, has_example=part.rows[0] == images.rows[0]))
        for answering, part in split_by_fold(entries, images)
        if len(part)
    ]
    return join_folds(by_fold, images)


def _evaluate(
    entries: Sequence[NamedPredictor],
    eval_set: EvaluationSet,
    images: Images,
    records: Records,
    inference: InferenceSettings,
    bar: tqdm,
    has_example: bool,
) -> Iterator[Record]:
    """Yield each predictor's record of these images of the set. With `has_example`, keep the first for the report."""
    if eval_set.condition == HOLDOUT:  # Its thresholds are for bundles, which are served in float32.
        inference = replace(inference, precision="32-true")
    if eval_set.change is None and records.outlast_the_process:
        images = network_inputs(shared_backbone(entry.predictor for entry in entries), images, inference)

    def chunks() -> Iterator[Tensor]:
        """Yield the predictors' inputs, and save the first image as the condition's example."""
        for index, chunk in enumerate(eval_set.chunks(images)):
            if has_example and index == 0 and not eval_set.condition.is_split:
                # A chunk of features has no pixels, so the image is then read again.
                first = images.preprocessing.read(images.source, images.rows[0]) if are_features(chunk) else chunk[0]
                records.save_example(eval_set.condition, to_bytes(first).cpu().numpy())
            yield to_unit(chunk)

    labels = np.full(len(images), -1) if eval_set.condition.is_outlier else images.labels
    notes = eval_set.notes | {"precision": resolve_precision(inference.precision, images.device)}
    predictors, notes_by_entry = zip(*(_predictor_for_set(entry, eval_set) for entry in entries), strict=True)
    predictions = predict_chunks(predictors, chunks(), inference, bar, per_class=eval_set.condition == CLEAN)
    for entry, prediction, entry_notes in zip(entries, predictions, notes_by_entry, strict=True):
        if not prediction.log_probs.isfinite().all():
            raise UserError(f"{entry.info.name} gave outputs that are not finite under {eval_set.condition.key}")
        log_probs = prediction.log_probs.numpy()
        scores = {name: values.numpy() for name, values in prediction.uncertainties.items()}
        extras = {f"per_class.{name}": values.numpy() for name, values in prediction.per_class.items()}
        yield Record(
            eval_set.condition, eval_set.inputs, images.rows, labels, log_probs, scores, notes | entry_notes, extras
        )


def _predictor_for_set(entry: NamedPredictor, eval_set: EvaluationSet) -> tuple[Predictor, dict[str, str]]:
    """Return the predictor that answers on this set, adapted to it if it adapts, and notes for its record."""
    if entry.adapt is None:
        return entry.predictor, {}
    adapted, changes = entry.adapt(eval_set)
    return adapted.scored_by(entry.predictor.scores), {"adaptation": changes}


def _passes_per_image(entries: Sequence[NamedPredictor]) -> int:
    """Count the forward passes of one image after adaptation, which may give a predictor members of its own."""
    adapting = (entry.predictor.passes for entry in entries if entry.adapt and not entry.predictor.frozen_backbone)
    return count_passes(entry.predictor for entry in entries) + sum(adapting)
