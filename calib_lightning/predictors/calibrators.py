"""Our calibrators by name; fitting any calibrator, and making ours again from their state."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from calib_lightning.base.errors import UserError, describe, expecting
from calib_lightning.contracts import Calibrator
from calib_lightning.inputs import limits
from calib_lightning.models.outputs import refuse_probabilities
from calib_lightning.predictors.affine import Affine, choose_precision, fit_affine
from calib_lightning.predictors.temperature import Temperature, fit_temperature


def check_calibrators(kinds: Sequence[str], classes: int) -> None:
    if "dirichlet" in kinds and classes > limits.DIRICHLET_CLASSES:
        raise UserError(
            "the dirichlet calibrator fits a weight for each pair of classes, so it takes up to "
            f"{limits.DIRICHLET_CLASSES} of them, not {classes}: use vector"
        )


def calibrator_from(state: dict[str, Tensor]) -> nn.Module:
    if not state:
        return nn.Identity()
    return (
        Temperature(state["temperature"].item()) if "temperature" in state else Affine(state["weight"], state["bias"])
    )


class TemperatureScaling:
    def fit(self, log_probs: Tensor, labels: Tensor) -> Temperature:
        return Temperature(*fit_temperature(log_probs, labels))


@dataclass(frozen=True)
class AffineScaling:
    """Dirichlet calibration if its matrix is `full`, and otherwise vector scaling."""

    full: bool

    def fit(self, log_probs: Tensor, labels: Tensor) -> Affine:
        check_calibrators(["dirichlet"] * self.full, log_probs.shape[1])
        return fit_affine(log_probs, labels, self.full, choose_precision(log_probs, labels, self.full))


CALIBRATORS: dict[str, Calibrator] = {
    "temperature": TemperatureScaling(),
    "vector": AffineScaling(full=False),
    "dirichlet": AffineScaling(full=True),
}


@dataclass(frozen=True)
class Calibration:
    """A fitted calibrator, with what a report says about it."""

    module: nn.Module
    metadata: dict[str, float]
    warnings: list[str]

    @classmethod
    def fit(cls, calibrator: Calibrator, log_probs: Tensor, labels: Tensor) -> Self:
        with torch.enable_grad():
            module = calibrator.fit(log_probs.clone(), labels.clone())
        if isinstance(module, Temperature | Affine):
            return cls(module, module.metadata, module.warnings)
        expected = (
            f"{type(calibrator).__name__}.fit must return an nn.Module from log-probabilities [N, K] to logits [N, K]"
        )
        if not isinstance(module, nn.Module):
            raise UserError(f"{expected}, not {describe(module)}")
        with expecting(expected), torch.no_grad():
            module = copy.deepcopy(module).eval()
            if getattr(logits := module(log_probs.clone()), "shape", None) != log_probs.shape:
                raise UserError(f"for {describe(log_probs)} it gave {describe(logits)}")
            refuse_probabilities(logits)
        return cls(nn.Sequential(module, nn.LogSoftmax(-1)), {}, [])
