"""The values of `method=`. Each says how to train, and which predictors come of it."""

from typing import Annotated

from pydantic import Field

from calib_lightning.methods.baseline import Baseline, Pretrained
from calib_lightning.methods.ensemble import DeepEnsemble, SelectedEnsemble
from calib_lightning.methods.evidential import BinaryEvidential, Evidential
from calib_lightning.methods.laplace import Laplace
from calib_lightning.methods.mc_dropout import McDropout
from calib_lightning.methods.swag import Swag

MethodSettings = Annotated[
    Baseline
    | Pretrained
    | Swag
    | Laplace
    | McDropout
    | Evidential
    | BinaryEvidential
    | DeepEnsemble
    | SelectedEnsemble,
    Field(discriminator="name"),
]
