"""What the tasks that take a bundle have in common."""

from typing import Literal

import torch
from pydantic import ConfigDict, NonNegativeInt, PositiveInt

from calib_lightning.base.errors import UserError
from calib_lightning.base.settings import Settings
from calib_lightning.bundles.bundled import Bundled
from calib_lightning.data.depth import PixelRange
from calib_lightning.runtime.console import log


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


def threshold_for(predictor: Bundled, typed: float | None) -> float | None:
    """The one that is typed, or else the bundle's own. None never abstains."""
    guarantee, score = predictor.abstention, predictor.score
    if typed is not None and typed < 0 and score not in predictor.scores:
        raise UserError(f"threshold={typed:g} would defer every answer, since {score} is never negative")
    if typed is None and guarantee and guarantee.threshold is not None:
        log.info("Abstaining by %s, for a risk of %g on images like the holdout split's.", score, guarantee.risk)
        return guarantee.threshold
    if typed is None:
        log.warning("the bundle has no guaranteed threshold, so it never abstains: threshold= sets one on %s", score)
    return typed
