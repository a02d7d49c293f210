"""The calibrators by name: fitting one, and making it again from its state."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor, nn

from calib_lightning.base.errors import UserError
from calib_lightning.base.settings import CalibratorName
from calib_lightning.inputs import limits
from calib_lightning.predictors.affine import Affine, choose_precision, fit_affine
from calib_lightning.predictors.temperature import Temperature, fit_temperature


def check_calibrators(kinds: list[CalibratorName], classes: int) -> None:
    if "dirichlet" in kinds and classes > limits.DIRICHLET_CLASSES:
        raise UserError(
            "the dirichlet calibrator fits a weight for each pair of classes, so it takes up to "
            f"{limits.DIRICHLET_CLASSES} of them, not {classes}: use vector"
        )


def calibrator_from(state: dict[str, Tensor]) -> nn.Module:
    if not state:
        return nn.Identity()
    return Temperature(state["temperature"].item()) if "temperature" in state else Affine(**state)


@dataclass(frozen=True)
class Calibration:
    state: dict[str, Tensor]
    metadata: dict[str, float]
    warnings: list[str]

    @classmethod
    def fit(cls, kind: CalibratorName, log_probs: Tensor, labels: Tensor) -> Self:
        if kind == "temperature":
            temperature, warning = fit_temperature(log_probs, labels)
            return cls(
                Temperature(temperature).state_dict(), {"temperature": temperature}, [warning] if warning else []
            )
        precision = choose_precision(log_probs, labels, kind == "dirichlet")
        affine = fit_affine(log_probs, labels, kind == "dirichlet", precision)
        return cls(affine.state_dict(), {"calibrator_precision": precision}, [])
