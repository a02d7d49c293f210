"""Joining the ranks' shares of a record."""

from dataclasses import replace

import numpy as np

from calib_lightning.runtime import distributed
from calib_lightning.store.predictors import PredictorInfo
from calib_lightning.store.records import Record, Records


def save_joined(records: Records, predictors: list[PredictorInfo], shards: list[Record]) -> None:
    """`shards` has this rank's rows for each of `predictors`, or is empty if the rank had no image."""
    found = [each for each in distributed.gather(shards) if each]
    for predictor, parts in zip(predictors, zip(*found, strict=True), strict=False):
        records.save(predictor, _joined(parts))


def _joined(parts: tuple[Record, ...]) -> Record:
    first, *others = parts
    if not others:
        return first
    return replace(
        first,
        ids=np.concatenate([part.ids for part in parts]),
        labels=np.concatenate([part.labels for part in parts]),
        log_probs=np.concatenate([part.log_probs for part in parts]),
        uncertainties={
            name: np.concatenate([part.uncertainties[name] for part in parts]) for name in first.uncertainties
        },
        extras={name: np.concatenate([part.extras[name] for part in parts]) for name in first.extras},
    )
