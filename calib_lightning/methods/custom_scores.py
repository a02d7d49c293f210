"""The user's own uncertainty scores in a study: tried before training, and fitted for each predictor after it."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

import torch
from torch import Tensor

from calib_lightning.base import UserError, digest, expecting_of_user_code, seeded, target_digest
from calib_lightning.evaluation import NamedPredictor, chunk_size, network_inputs
from calib_lightning.methods.fitted import fitted_cache_path
from calib_lightning.monitoring import observe_outputs
from calib_lightning.predictors import CustomScore, Members, Predictor
from calib_lightning.runs import load_or_compute_checkpoint
from calib_lightning.training import Job

_MOST_IMAGES = 20_000  # The training images that a score is fitted on.
_MOST_LOGITS = 2**27  # Half a gigabyte, which many members and classes reach with fewer images.
_TRIAL_IMAGES_PER_CLASS = 16


def check_custom_scores(job: Job, to_ship: str | None) -> None:
    """Try each score on made-up outputs. The one named `to_ship` must also survive being stored in a bundle."""
    if not job.scores:
        return
    classes = len(job.splits.classes)
    network = Predictor([job.network]).to(job.trainers.device)
    width = observe_outputs(network, job.example_inputs(), job.inference).features.shape[1]
    with seeded(0):
        labels = torch.arange(_TRIAL_IMAGES_PER_CLASS * classes + width) % classes
        trial = {
            "logits": torch.randn(2, len(labels), classes),
            "features": torch.rand(len(labels), width),
            "labels": labels,
        }
    for name, config in job.scores.items():
        score = CustomScore(name, config)
        if score.fitted_on:
            if job.splits.folds or not len(job.splits.train):
                raise UserError(
                    f"the score {name} is fitted on one model's training images, so it needs those, and no data.folds"
                )
            score.fit(trial)
        with expecting_of_user_code(
            f"the score {name} must take logits [M, N, K], or features [N, D], to a value for each image"
        ):
            score(trial["logits"][:, :3], trial["features"][:3])
        if name == to_ship and not score.can_be_stored(trial["logits"][:, :3], trial["features"][:3]):
            raise UserError(
                f"a bundle cannot hold the score {name}: keep all that its fit learns in tensors that are its "
                "attributes, or set bundles=false"
            )


def add_custom_scores(job: Job, entries: Sequence[NamedPredictor]) -> list[NamedPredictor]:
    """Return the entries with the user's scores. A predictor and its calibrated variants share one fit of each.

    The scores' settings and source become part of each digest, so that no record of an earlier version is reused.
    """
    if not job.scores:
        return list(entries)
    recipes = {name: target_digest(config) for name, config in job.scores.items()}
    scored = []
    for _, (plain, *calibrated) in groupby(entries, lambda entry: entry.info.key):
        scores = {name: CustomScore(name, config) for name, config in job.scores.items()}
        for score in scores.values():
            if score.fitted_on:
                score.fit(_training_outputs(job, plain, with_logits="logits" in score.fitted_on))
        for entry in (plain, *calibrated):
            info = replace(entry.info, digest=digest(entry.info.digest, recipes))
            scored.append(replace(entry, info=info, predictor=entry.predictor.scored_by(scores)))
    return scored


def _training_outputs(job: Job, entry: NamedPredictor, with_logits: bool) -> dict[str, Tensor]:
    """Return the predictor's outputs on training images, from the run's cache. Features take only the first member."""
    predictor = entry.predictor
    if not with_logits:
        leaf, readout = next(predictor.leaves())
        predictor = Predictor(Members([leaf]), readout)
    images = job.splits.train.first(
        min(_MOST_IMAGES, _MOST_LOGITS // (predictor.members.count * len(job.splits.classes)))
    )

    def compute() -> dict[str, Tensor]:
        chunks = network_inputs(predictor.frozen_backbone, images, job.inference).batches(chunk_size(images))
        parts = [observe_outputs(predictor, chunk, job.inference) for chunk in chunks]
        return {
            "logits": torch.cat([part.logits for part in parts], 1),
            "features": torch.cat([part.features for part in parts]),
        }

    path = fitted_cache_path(job, f"{entry.info.key}+training", digest(entry.info.digest, with_logits))
    return load_or_compute_checkpoint(path, compute) | {"labels": torch.from_numpy(images.labels)}
