"""Labelling new images: the rows of predictions.csv."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from calib_lightning.base import log, progress
from calib_lightning.bundles.served import (
    ServedPredictor,
    announce_decision,
    choose_abstention_threshold,
    choose_novelty_threshold,
)
from calib_lightning.data import Images, to_unit
from calib_lightning.evaluation import InferenceSettings, chunk_size, count_passes, predict_chunks
from calib_lightning.monitoring import (
    FEWEST_TO_SHOW_SHIFT,
    Sample,
    assess_shift,
    choose_sample_indices,
    require_reference,
    select_scores,
)
from calib_lightning.predictors import Predictor

_SET_SEPARATOR = "|"  # Between the classes of a prediction set.


def label_in_chunks(
    bundle: ServedPredictor,
    images: Images,
    inference: InferenceSettings,
    *,
    adapt: bool,
    threshold: float | None,
    unknown_rate: float,
) -> Iterator[pd.DataFrame]:
    """Yield the rows of predictions.csv a few at a time, so that memory does not grow with the images.

    The unadapted predictor judges which images are unknown, since the threshold for that was set on it.
    """
    adapted = _adapt_to_sample(bundle, images, inference) if adapt else None
    threshold = choose_abstention_threshold(bundle, threshold, is_adapted=adapted is not None)
    announce_decision(bundle, is_adapted=adapted is not None)
    has_sets = bundle.abstention is not None and bundle.abstention.set_threshold is not None
    classes = np.array(bundle.classes, object)
    novelty_limit = choose_novelty_threshold(bundle.reference, unknown_rate)
    unadapted = bundle.scored_by({} if novelty_limit is None else select_scores(["novelty"], bundle.reference))
    predictors = [unadapted] if adapted is None else [unadapted, adapted]
    size = chunk_size(images)
    with progress(None, "Predicting", total=len(images) * count_passes(predictors), unit="pass") as bar:
        for start, pixels in zip(range(0, len(images), size), images.batches(size), strict=True):
            predictions = predict_chunks(predictors, [to_unit(pixels)], inference, bar)
            answer = predictions[-1]  # The adapted predictor's, if there is one.
            unadapted_scores = predictions[0].uncertainties
            probabilities = answer.log_probs.exp().numpy()
            uncertainty = answer.uncertainties[bundle.score].double().numpy()
            labels = bundle.answers(answer).numpy()
            columns = {
                "path": [images.source.name(row) for row in images.rows[start : start + size]],
                "label": classes[labels],
                "confidence": probabilities[np.arange(len(labels)), labels],
                "uncertainty": uncertainty,
                "abstain": uncertainty > (np.inf if threshold is None else threshold),
                "unknown": np.nan if novelty_limit is None else (unadapted_scores["novelty"] > novelty_limit).numpy(),
                "set": [_SET_SEPARATOR.join(classes[row]) for row in bundle.sets(answer).numpy()]
                if has_sets
                else np.nan,
            }
            yield pd.DataFrame(columns).join(pd.DataFrame(probabilities, columns=bundle.classes).add_prefix("prob_"))


def _adapt_to_sample(bundle: ServedPredictor, images: Images, inference: InferenceSettings) -> Predictor | None:
    """Return the predictor adapted to a sample of the images, or None if adaptation declines."""
    reference = require_reference(bundle.reference, "adapt=true")
    if len(images) < FEWEST_TO_SHOW_SHIFT:
        log.warning("adaptation declined: it takes at least %d images to show a shift", FEWEST_TO_SHOW_SHIFT)
        return None
    sampled = replace(images, rows=images.rows[choose_sample_indices(len(images), images.preprocessing.shape)])
    sample = Sample.of(bundle, sampled.batches(chunk_size(sampled)), inference, sampled.groups)
    assessment = assess_shift(bundle, reference, sample, inference)
    log.info("%s", assessment.sentence)
    return assessment.adapted().scored_by(bundle.scores) if assessment.changes else None
