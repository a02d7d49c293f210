"""Each predictor's reference statistics, and what a study makes of them: fitted scores, and the variants of `adapt`."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby

from calib_lightning.base import Stopwatch, digest, distributed, progress
from calib_lightning.evaluation import EvaluationSet, InferenceSettings, NamedPredictor
from calib_lightning.methods.fitted import fitted_path
from calib_lightning.monitoring import (
    FEWEST_IMAGES,
    FEWEST_TO_FIT,
    Reference,
    Sample,
    assess,
    sample_size,
    scores_named,
)
from calib_lightning.predictors import Predictor, Temperature
from calib_lightning.runs import ADAPT, DECLINED, add_timing, cached
from calib_lightning.training import Job

_VERSION = 2  # Raise it when the statistics or the adaptation change, so that stored results are not reused.


def fit_references(job: Job, entries: Sequence[NamedPredictor]) -> dict[str, Reference]:
    """By key, since calibrated variants share theirs. There are none with too few validation images."""
    splits, stopwatch = job.splits, Stopwatch()

    def fitted(entry: NamedPredictor) -> Reference:
        fit = partial(Reference.fit, entry.predictor, splits.train, splits.validation, splits.holdout, job.inference)
        path = fitted_path(job, f"{entry.info.key}+reference", _identity(job, entry))
        return Reference.from_state(cached(path, lambda: dict(fit().state())))

    plain = [each for each in entries if not each.info.calibrator and len(splits.validation) >= FEWEST_TO_FIT]
    found = distributed.rank_zero_first(
        lambda: {each.info.key: fitted(each) for each in progress(plain, "Describing the images", unit="predictor")}
    )
    add_timing(job.run.records, "reference", stopwatch.lap())
    return found


def monitored(
    job: Job, entries: Sequence[NamedPredictor], references: dict[str, Reference], scores: Collection[str]
) -> Iterator[NamedPredictor]:
    """The entries with these scores and, under `adapt`, an adapting variant after each family."""
    for key, family in groupby(entries, lambda each: each.info.key):
        own = scores_named(scores, reference := references.get(key))
        plain, *calibrated = (replace(each, predictor=each.predictor.scored_by(own)) for each in family)
        yield from (plain, *calibrated)
        if job.adapt and reference:
            metadata = {name: value for name, value in plain.info.metadata.items() if name != "validation_nll"}
            info = plain.info.calibrated(ADAPT, digest(_identity(job, plain), ADAPT), metadata, [])
            yield NamedPredictor(
                info, plain.predictor, adapt=partial(_adapted, plain.predictor, reference, job.inference)
            )


def _identity(job: Job, entry: NamedPredictor) -> str:
    held_out = job.splits.validation, job.splits.holdout
    return digest(_VERSION, entry.info.digest, *(digest(each.fingerprint, each.contents) for each in held_out))


def _adapted(
    predictor: Predictor, reference: Reference, inference: InferenceSettings, eval_set: EvaluationSet
) -> tuple[Predictor, str]:
    """It sees no label. Where it declines, it has the reference's temperature."""
    images = eval_set.load()
    images = images.first(sample_size(images.preprocessing.shape))
    if len(images) < FEWEST_IMAGES:
        return predictor.calibrated(Temperature(reference.scores.temperature).to(images.device)), "too few images"
    if eval_set.change is None:
        sample = Sample.read(predictor, images, inference)
    else:
        sample = Sample.of(predictor, eval_set.chunks(images), inference, images.groups)
    found = assess(predictor, reference, sample, inference)
    return found.adapted(), ", ".join(found.changes) or DECLINED
