"""`method.tune_on`: the images on which scales, priors and calibrators are chosen."""

from dataclasses import replace
from itertools import product
from typing import Literal

import torch
from torch import Tensor

from calib_lightning._benchmark import EXTRA, SEVERITIES
from calib_lightning._hashing import digest
from calib_lightning.corruptions.apply import check_size, corrupt
from calib_lightning.data.images import Images
from calib_lightning.evaluation.conditions import Trial
from calib_lightning.evaluation.corrupted import GENERATOR_VERSION
from calib_lightning.store.records import VALIDATION

TuneOn = Literal["clean", "corrupted"]
_MIX = list(product(EXTRA, (0, *SEVERITIES)))


def tuning_trial(validation: Images, tune_on: TuneOn) -> Trial:
    trial = Trial.plain(VALIDATION, validation)
    if tune_on == "clean":
        return trial
    check_size(validation.frame.height, validation.frame.width)
    return replace(trial, inputs=digest(trial.inputs, _MIX, GENERATOR_VERSION), change=under_extra_corruptions)


def under_extra_corruptions(pixels: Tensor, ids: Tensor) -> Tensor:
    """Its id gives each image one of the four extra corruptions, and a severity from 0, which is none, to 5."""
    mixed, shares = pixels.clone(), ids % len(_MIX)
    for share, (name, severity) in enumerate(_MIX):
        if severity and len(rows := torch.where(shares == share)[0]):
            mixed[rows] = corrupt(pixels[rows], name, severity, ids=ids[rows])
    return mixed
