"""The settings of the tasks that run a bundle on new images."""

from typing import Literal

import torch
from pydantic import ConfigDict, NonNegativeInt, PositiveInt

from calib_lightning.base.errors import UserError
from calib_lightning.base.settings import Settings
from calib_lightning.data.depth import PixelRange


class Reading(Settings):
    model_config = ConfigDict(extra="ignore")

    skip_damaged: bool
    pixel_range: PixelRange | Literal["auto"] | None
    eval_batch_size: PositiveInt | None
    workers: NonNegativeInt | None


class Hardware(Settings):
    model_config = ConfigDict(extra="ignore")

    accelerator: str

    def device(self) -> torch.device:
        found = torch.accelerator.current_accelerator(check_available=True)
        if self.accelerator == "cpu" or (self.accelerator == "auto" and found is None):
            return torch.device("cpu")
        if found is None or self.accelerator not in ("auto", "gpu", found.type):
            raise UserError(f"trainer.accelerator={self.accelerator} is not available here")
        return found
