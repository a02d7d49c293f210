"""Each predictor's reference statistics, and what a study makes of them: fitted scores, and the variants of `adapt`."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby

from calib_lightning.base import Stopwatch, digest, distributed, progress
from calib_lightning.evaluation import EvaluationSet, InferenceSettings, NamedPredictor
from calib_lightning.methods.fitted import fitted_cache_path
from calib_lightning.monitoring import (
    FEWEST_FOR_REFERENCE,
    FEWEST_TO_SHOW_SHIFT,
    Reference,
    Sample,
    assess_shift,
    sample_size,
    select_scores,
)
from calib_lightning.predictors import Predictor, Temperature
from calib_lightning.runs import ADAPT, DECLINED, add_timing, load_or_compute_checkpoint
from calib_lightning.training import Job

_REFERENCE_VERSION = 2  # Raise it when the statistics or the adaptation change, so that no stored result is reused.


def fit_references(job: Job, entries: Sequence[NamedPredictor]) -> dict[str, Reference]:
    """Fit each uncalibrated predictor's reference statistics, or none if there are too few validation images.

    They are returned by the predictor's key, which its calibrated variants share.
    """
    splits = job.splits
    stopwatch = Stopwatch()

    def fit_or_load(entry: NamedPredictor) -> Reference:
        fit = partial(Reference.fit, entry.predictor, splits.train, splits.untrained, splits.holdout, job.inference)
        path = fitted_cache_path(job, f"{entry.info.key}+reference", _reference_digest(job, entry))
        return Reference.from_state(load_or_compute_checkpoint(path, lambda: dict(fit().state())))

    has_enough_images = len(splits.untrained) >= FEWEST_FOR_REFERENCE
    uncalibrated = [entry for entry in entries if not entry.info.calibrator] if has_enough_images else []
    references = distributed.rank_zero_first(
        lambda: {
            entry.info.key: fit_or_load(entry)
            for entry in progress(uncalibrated, "Describing the images", unit="predictor")
        }
    )
    add_timing(job.run.records, "reference", stopwatch.lap())
    return references


def add_scores_and_adaptation(
    job: Job, entries: Sequence[NamedPredictor], references: dict[str, Reference], scores: Collection[str]
) -> Iterator[NamedPredictor]:
    """Yield the entries with these uncertainty scores and, under `adapt`, an adapting variant after each family.

    A family is a predictor followed by its calibrated variants.
    """
    for key, family in groupby(entries, lambda entry: entry.info.key):
        reference = references.get(key)
        fitted_scores = select_scores(scores, reference)
        plain, *calibrated = (replace(entry, predictor=entry.predictor.scored_by(fitted_scores)) for entry in family)
        yield from (plain, *calibrated)
        if job.adapt and reference:
            metadata = {name: value for name, value in plain.info.metadata.items() if name != "validation_nll"}
            info = plain.info.calibrated(ADAPT, digest(_reference_digest(job, plain), ADAPT), metadata, [])
            yield NamedPredictor(
                info, plain.predictor, adapt=partial(_adapt_to, plain.predictor, reference, job.inference)
            )


def _reference_digest(job: Job, entry: NamedPredictor) -> str:
    """Return the digest of what a reference depends on: the predictor, and the validation and holdout images."""
    held_out = job.splits.validation, job.splits.holdout
    return digest(
        _REFERENCE_VERSION, entry.info.digest, *(digest(images.fingerprint, images.contents) for images in held_out)
    )


def _adapt_to(
    predictor: Predictor, reference: Reference, inference: InferenceSettings, eval_set: EvaluationSet
) -> tuple[Predictor, str]:
    """Adapt the predictor to a set's images, with no labels, and return it with a note of what changed.

    Where adaptation is declined, the predictor gets the reference's temperature.
    """
    images = eval_set.load()
    images = images.first(sample_size(images.preprocessing.shape))
    if len(images) < FEWEST_TO_SHOW_SHIFT:
        return predictor.calibrated(Temperature(reference.scores.temperature).to(images.device)), "too few images"
    if eval_set.change is None:
        sample = Sample.read(predictor, images, inference)
    else:
        sample = Sample.of(predictor, eval_set.chunks(images), inference, images.groups)
    assessment = assess_shift(predictor, reference, sample, inference)
    return assessment.adapted(), ", ".join(assessment.changes) or DECLINED
