"""Temperature scaling (Guo et al. 2017) of pooled log-probabilities."""

import math

import torch
from scipy.optimize import brentq
from torch import Tensor, nn

from calib_lightning.metrics.reliability import Z_95

_LOWEST, _HIGHEST = 0.01, 100.0


class Temperature(nn.Module):
    """Log-probabilities [N, K] → log softmax(· / T)."""

    temperature: Tensor

    def __init__(self, temperature: float, warning: str | None = None) -> None:
        super().__init__()
        self.metadata, self.warnings = {"temperature": temperature}, [warning] if warning else []
        self.register_buffer("temperature", torch.tensor(temperature))

    def forward(self, log_probs: Tensor) -> Tensor:
        return (log_probs / self.temperature).log_softmax(-1)


def fit_temperature(logits: Tensor, labels: Tensor) -> tuple[float, str | None]:
    """The T with the lowest NLL on `logits` [N, K], and a warning if the data cannot settle it.

    The NLL is convex in 1/T, so its slope has at most one root.
    """
    margins = logits.double() - logits.double().gather(1, labels[:, None])
    if (margins <= 0).all():
        # The NLL then falls all the way to T = 0, which would make the first mistake on new data ruinous.
        return 1.0, "no validation image is wrong, so no temperature can be fitted and it stays at 1"

    def slope(log_temperature: float) -> float:
        return -((margins / math.exp(log_temperature)).softmax(1) * margins).sum(1).mean().item()

    low, high = math.log(_LOWEST), math.log(_HIGHEST)
    if slope(low) < 0 < slope(high):
        temperature, warning = math.exp(brentq(slope, low, high)), None
    else:
        temperature = _HIGHEST if slope(high) <= 0 else _LOWEST
        warning = f"the temperature hit its bound of {temperature:g}: do not trust it"
    if temperature < 1 and _fisher_information(margins / temperature) < Z_95**2:
        # The 95% interval of 1/T reaches zero. One narrow mistake gives a T as ruinous as none does.
        is_mostly_wrong = (margins.amax(1) > 0).double().mean() > 0.5
        reason = "the model is too near to guessing" if is_mostly_wrong else "too few validation images are wrong"
        return 1.0, f"{reason} to support a temperature below 1, so it stays at 1"
    return temperature, warning


def _fisher_information(logits: Tensor) -> float:
    """What labels for `logits` [N, K] say about log T. At the fitted T, it is one over the variance of log T."""
    probabilities = logits.softmax(1)
    deviations = logits - (probabilities * logits).sum(1, keepdim=True)
    return (probabilities * deviations.square()).sum().item()
