"""Monitoring new images: whether they have drifted, what that costs, and which are strangest."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import chain

import numpy as np
from torch import Tensor

from calib_lightning.analysis import DriftTest, Monitored, StrangeImage
from calib_lightning.base import progress
from calib_lightning.bundles.served import ServedPredictor, unknown_threshold
from calib_lightning.data import Images, to_unit
from calib_lightning.evaluation import InferenceSettings, chunk_size, predict
from calib_lightning.monitoring import Sample, assess, random_order, required, sample_size, scores_named

_STRANGEST = 18


def monitor_images(
    bundle: ServedPredictor,
    images: Images,
    inference: InferenceSettings,
    *,
    false_alarm_rate: float,
    unknown_rate: float,
    seed: int,
) -> tuple[Monitored, list[int]]:
    """Return the findings, and the rows of the strangest images. The tests take a sample, which the `seed` chooses."""
    reference = required(bundle.reference, "task=monitor")
    threshold = unknown_threshold(reference, unknown_rate)
    order, size = random_order(len(images), seed), sample_size(images.preprocessing.shape)
    places, sampled, rest = order[:size], *(replace(images, rows=images.rows[each]) for each in np.split(order, [size]))
    # Not through the cache of features, which would grow with every image that is ever watched.
    sample = Sample.of(bundle, sampled.batches(chunk_size(images)), inference, sampled.groups)
    chunks = chain(sample.inputs.split(chunk_size(images)), replace(rest, resident_bytes=0).batches(chunk_size(images)))
    answers, confidence, novelty = _answers(bundle, chunks, order, inference)
    found = assess(bundle, reference, sample, inference, false_alarm_rate)
    drift, estimate, strangest = found.drift, found.estimate(answers[places]), np.argsort(-novelty)[:_STRANGEST]

    def strange(place: int) -> StrangeImage:
        path, label = images.source.name(images.rows[place]), bundle.classes[answers[place]]
        unknown = None if threshold is None else bool(novelty[place] > threshold)
        return StrangeImage(path, label, float(confidence[place]), float(novelty[place]), unknown)

    return Monitored(
        predictor=bundle.manifest.name,
        images=len(images),
        sampled=len(sample),
        independent=found.independent,
        drift=drift.found,
        drift_p_value=drift.p_value,
        false_alarm_rate=false_alarm_rate,
        changed=drift.changed,
        estimated_accuracy=estimate.accuracy if estimate else None,
        estimated_accuracy_low=estimate.low if estimate else None,
        estimated_accuracy_high=estimate.high if estimate else None,
        estimators=estimate.estimators if estimate else {},
        no_estimate_because=found.doubt,
        class_shares=dict(zip(bundle.classes, found.found_shares.tolist(), strict=True)),
        unknown_share=None if threshold is None else float((novelty > threshold).mean()),
        unknown_rate=unknown_rate,
        reference_images=reference.histograms.count,
        reference_accuracy=reference.validated.accuracy,
        reference_class_shares=dict(zip(bundle.classes, reference.validated.shares.tolist(), strict=True)),
        tests={
            test: DriftTest(p, drift.beyond_shares.get(test), drift.above_median.get(test))
            for test, p in drift.p_values.items()
        },
        strangest=[*map(strange, strangest)],
    ), images.rows[strangest].tolist()


def _answers(
    bundle: ServedPredictor, chunks: Iterable[Tensor], order: np.ndarray, inference: InferenceSettings
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns each image's class, confidence and novelty. The `chunks` bring the images in this `order`."""
    scored, done = bundle.scored_by(scores_named(["novelty"], bundle.reference)), 0
    answers, confidence, novelty = (np.empty(len(order), kind) for kind in (np.int64, np.float32, np.float32))
    with progress(None, "Predicting", total=len(order) * bundle.passes, unit="pass") as bar:
        for chunk in chunks:
            (found,) = predict([scored], [to_unit(chunk)], inference, bar)
            places = order[done : done + len(chunk)]
            answers[places] = found.log_probs.argmax(1).numpy()
            confidence[places] = found.log_probs.amax(1).exp().numpy()
            novelty[places] = found.uncertainties["novelty"].numpy()
            done += len(chunk)
    return answers, confidence, novelty
