"""Monitoring new images: whether they have drifted, what that costs, and which are strangest."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
from torch import Tensor

from calib_lightning.analysis import DriftTest, Monitored, StrangeImage
from calib_lightning.base import progress
from calib_lightning.bundles.served import ServedPredictor, choose_novelty_threshold
from calib_lightning.data import Images, to_unit
from calib_lightning.evaluation import InferenceSettings, chunk_size, predict_chunks
from calib_lightning.monitoring import (
    Sample,
    Tally,
    assess_shift,
    choose_sample_indices,
    random_order,
    require_reference,
    sample_size,
    select_scores,
    tally_sample,
)

_STRANGEST_COUNT = 18  # How many of the most novel images are listed.


@dataclass(frozen=True)
class MonitoredImages:
    """The findings on N images, and what a page and a history need beside them."""

    findings: Monitored
    strangest_rows: list[int]
    answers: np.ndarray  # [N], the predicted classes.
    tally: Tally


def monitor_images(
    bundle: ServedPredictor,
    images: Images,
    inference: InferenceSettings,
    *,
    false_alarm_rate: float,
    unknown_rate: float,
    seed: int,
) -> MonitoredImages:
    """Test images for drift and estimate the accuracy on them.

    Every image gets an answer and a novelty. The tests take only a sample, which the `seed` chooses.
    """
    reference = require_reference(bundle.reference, "task=monitor")
    threshold = choose_novelty_threshold(reference, unknown_rate)
    order = random_order(len(images), seed)
    sampled_indices, other_indices = np.split(order, [sample_size(images.preprocessing.shape)])
    sampled = replace(images, rows=images.rows[sampled_indices])
    others = replace(images, rows=images.rows[other_indices], resident_bytes=0)

    size = chunk_size(images)
    # Not through the cache of features, which would grow with every image that is ever watched.
    sample = Sample.of(bundle, sampled.batches(size), inference, sampled.groups)
    chunks = chain(sample.inputs.split(size), others.batches(size))
    answers, confidence, novelty = _predict_with_novelty(bundle, chunks, order, inference)
    assessment = assess_shift(bundle, reference, sample, inference, false_alarm_rate)
    drift = assessment.drift
    estimate = assessment.estimate(answers[sampled_indices])
    strangest = np.argsort(-novelty)[:_STRANGEST_COUNT]

    def describe(index: int) -> StrangeImage:
        path = images.source.name(images.rows[index])
        label = bundle.classes[answers[index]]
        is_unknown = None if threshold is None else bool(novelty[index] > threshold)
        return StrangeImage(path, label, float(confidence[index]), float(novelty[index]), is_unknown)

    findings = Monitored(
        predictor=bundle.manifest.name,
        images=len(images),
        sampled=len(sample),
        independent=assessment.independent,
        drift=drift.found,
        drift_p_value=drift.p_value,
        false_alarm_rate=false_alarm_rate,
        changed=drift.changed,
        estimated_accuracy=estimate.accuracy if estimate else None,
        estimated_accuracy_low=estimate.low if estimate else None,
        estimated_accuracy_high=estimate.high if estimate else None,
        estimators=estimate.estimators if estimate else {},
        no_estimate_because=assessment.doubt,
        class_shares=dict(zip(bundle.classes, assessment.found_shares.tolist(), strict=True)),
        unknown_share=None if threshold is None else float((novelty > threshold).mean()),
        unknown_rate=unknown_rate,
        reference_images=reference.histograms.count,
        reference_accuracy=reference.validated.accuracy,
        reference_class_shares=dict(zip(bundle.classes, reference.validated.shares.tolist(), strict=True)),
        tests={
            name: DriftTest(p_value, drift.beyond_shares.get(name), drift.above_median.get(name))
            for name, p_value in drift.p_values.items()
        },
        strangest=[describe(index) for index in strangest],
    )
    return MonitoredImages(findings, images.rows[strangest].tolist(), answers, assessment.tally)


def tally_images(bundle: ServedPredictor, images: Images, inference: InferenceSettings, seed: int) -> Tally | None:
    """Return what a sample of these images adds to the test of a stream, or None if there are no images."""
    if not len(images):
        return None
    sampled = replace(images, rows=images.rows[choose_sample_indices(len(images), images.preprocessing.shape, seed)])
    sample = Sample.of(bundle, sampled.batches(chunk_size(images)), inference, sampled.groups)
    return tally_sample(bundle, require_reference(bundle.reference, "task=monitor"), sample, inference)


def _predict_with_novelty(
    bundle: ServedPredictor, chunks: Iterable[Tensor], order: np.ndarray, inference: InferenceSettings
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each image's predicted class, confidence and novelty. The `chunks` bring the images in this `order`."""
    scored = bundle.scored_by(select_scores(["novelty"], bundle.reference))
    answers = np.empty(len(order), np.int64)
    confidence = np.empty(len(order), np.float32)
    novelty = np.empty(len(order), np.float32)
    start = 0
    with progress(None, "Predicting", total=len(order) * bundle.passes, unit="pass") as bar:
        for chunk in chunks:
            (prediction,) = predict_chunks([scored], [to_unit(chunk)], inference, bar)
            indices = order[start : start + len(chunk)]
            answers[indices] = prediction.log_probs.argmax(1).numpy()
            confidence[indices] = prediction.log_probs.amax(1).exp().numpy()
            novelty[indices] = prediction.uncertainties["novelty"].numpy()
            start += len(chunk)
    return answers, confidence, novelty
