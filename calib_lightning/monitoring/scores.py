"""Uncertainty scores by name. Some need the statistics of a predictor's own images, which a bundle may lack."""

from collections.abc import Collection
from typing import get_args

from calib_lightning.base.errors import UserError
from calib_lightning.base.settings import FittedScoreName
from calib_lightning.contracts import Score
from calib_lightning.monitoring.reference import Reference
from calib_lightning.predictors.features import FeatureScore
from calib_lightning.predictors.scores import LOGIT_SCORES

HOW_TO_GET = "task=evaluate run=RUN adds them to a run's bundles, and task=calibrate fits them on labelled images"


def required(reference: Reference | None, purpose: str) -> Reference:
    if reference is None:
        raise UserError(f"this bundle lacks the statistics of its own images that {purpose} needs: {HOW_TO_GET}")
    return reference


def scores_named(names: Collection[str], reference: Reference | None) -> dict[str, Score | FeatureScore]:
    """Those among the `names` that no readout gives."""
    scores: dict[str, Score | FeatureScore] = {name: score for name, score in LOGIT_SCORES.items() if name in names}
    for name in filter(names.__contains__, get_args(FittedScoreName)):
        scores[name] = required(reference, f"the score {name}").scores.by_name()[name]
    return scores
