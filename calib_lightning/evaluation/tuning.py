"""`method.tune_on`: the images on which scales, priors and calibrators are chosen."""

from dataclasses import replace
from itertools import product
from typing import Literal

import torch
from torch import Tensor

from calib_lightning.base.hashing import digest
from calib_lightning.corruptions.apply import check_size, corrupt
from calib_lightning.data.images import Images
from calib_lightning.evaluation.conditions import EvaluationSet
from calib_lightning.evaluation.corrupted import GENERATOR_VERSION
from calib_lightning.inputs.corruption_names import EXTRA, SEVERITIES
from calib_lightning.store.conditions import VALIDATION

TuneOn = Literal["clean", "corrupted"]
_MIX = list(product(EXTRA, (0, *SEVERITIES)))


def tuning_set(validation: Images, tune_on: TuneOn) -> EvaluationSet:
    eval_set = EvaluationSet.plain(VALIDATION, validation)
    if tune_on == "clean":
        return eval_set
    check_size(validation.preprocessing.height, validation.preprocessing.width)
    return replace(eval_set, inputs=digest(eval_set.inputs, _MIX, GENERATOR_VERSION), change=under_extra_corruptions)


def under_extra_corruptions(pixels: Tensor, ids: Tensor) -> Tensor:
    """Its id gives each image one of the four extra corruptions, and a severity from 0, which is none, to 5."""
    mixed, kinds = pixels.clone(), ids % len(_MIX)
    for kind, (name, severity) in enumerate(_MIX):
        if severity and len(rows := torch.where(kinds == kind)[0]):
            mixed[rows] = corrupt(pixels[rows], name, severity, ids=ids[rows])
    return mixed
