"""The values of `method=`. Each says how to train, and which predictors come of it."""

from typing import Annotated

from pydantic import Field

from calib_lightning.methods.baseline import Baseline
from calib_lightning.methods.swag import Swag

MethodSettings = Annotated[Baseline | Swag, Field(discriminator="name")]
