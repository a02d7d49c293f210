"""What a run's holdout must hold for the promise that is asked of it, as far as that is known before training."""

import math

import numpy as np

from calib_lightning.analysis import announce_best_risk
from calib_lightning.base import log
from calib_lightning.data import Images, Splits
from calib_lightning.metrics import holdout_sizes
from calib_lightning.runs import Decision, RunFolder
from calib_lightning.studies.settings import Request


def with_sized_holdout(request: Request, splits: Splits, run: RunFolder) -> Request:
    """Return the request with the sizes for `data.holdout=auto`: the stored run's, or else those that a cut needs."""
    sizes = run.read_study()["data"].get("holdout_range") if run.has_something_to_lose() else None
    if sizes is None and (promise := request.decision.promise) and len(splits.train):
        share = _share_that_counts(decision_before_training(request, splits), splits.train)
        trials = holdout_sizes(1 - promise[1], request.abstention.confidence)
        sizes = [math.ceil(count / share) for count in trials] if share else None
    if sizes is None or tuple(sizes) == request.data.holdout_range:
        return request
    return request.model_copy(update={"data": request.data.model_copy(update={"holdout_range": tuple(sizes)})})


def announce_holdout(request: Request, splits: Splits) -> None:
    """Say before training what the holdout can promise at best, and warn if that is less than is asked."""
    holdout = splits.holdout
    remedy = f"raise {holdout_setting_name(request)}"
    if request.trains:
        remedy += ", or set data.folds=5"
    if (promise := request.decision.promise) is None:
        announce_best_risk(holdout.independent, holdout.groups is not None, request.abstention, remedy)
        return
    rate, level = promise
    count = round(holdout.independent * _share_that_counts(decision_before_training(request, splits), holdout))
    fewest, _ = holdout_sizes(1 - level, request.abstention.confidence)
    if count < fewest:
        kind = "negative" if rate == "specificity" else "positive"
        log.warning(
            "a %s of %g needs %d %s holdout images, and there are %d: %s", rate, level, fewest, kind, count, remedy
        )


def holdout_setting_name(request: Request) -> str:
    """Return the name of the setting that decides the size of the holdout."""
    return "data.calibration" if request.data.is_audit else "data.holdout"


def decision_before_training(request: Request, splits: Splits) -> Decision:
    """Return the run's decision, as far as it is known before training."""
    labels = (splits.train if len(splits.train) else splits.test).labels
    shares = np.bincount(labels, minlength=len(splits.classes)) / len(labels)
    return Decision.of(request.decision, splits.classes, shares, class_weights(request, splits))


def class_weights(request: Request, splits: Splits) -> list[float]:
    weights = request.training.weights_of_classes(splits.train.labels, splits.classes)
    return [] if weights is None else weights.tolist()


def _share_that_counts(decision: Decision, images: Images) -> float:
    """Return the share of the images that a cut's promise rests on. A precision rests on about the positives."""
    positives = float(decision.is_positive(images.labels).mean())
    return 1 - positives if decision.settings.specificity else positives
