"""Vector scaling (Guo et al. 2017) and Dirichlet calibration (Kull et al. 2019) of pooled log-probabilities.

Both are log softmax(W log p + b), with W diagonal or full. For two classes the second is beta calibration. They have
2K and K² + K parameters, often more than a validation split can settle, so a Gaussian prior holds them near temperature
scaling, as firmly as cross-validation within that split asks.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

from calib_lightning.predictors.temperature import fit_temperature

_PRECISIONS = (1e6, 1e4, 1e3, 1e2, 10.0, 1.0, 0.1)
_FOLDS = 4
_ROWS_TO_CHOOSE_ON = 10_000


def _affine(log_probs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return ((log_probs * weight if weight.ndim == 1 else log_probs @ weight.T) + bias).log_softmax(-1)


class Affine(nn.Module):
    """Log-probabilities [N, K] → log softmax(W · + b). `weight` is W [K, K], or its diagonal [K]."""

    weight: Tensor
    bias: Tensor

    def __init__(self, weight: Tensor, bias: Tensor, precision: float | None = None) -> None:
        super().__init__()
        self.metadata = {"calibrator_precision": precision} if precision else {}
        self.warnings: list[str] = []
        self.register_buffer("weight", weight.float())
        self.register_buffer("bias", bias.float())

    def forward(self, log_probs: Tensor) -> Tensor:
        return _affine(log_probs, self.weight, self.bias)


def fit_affine(log_probs: Tensor, labels: Tensor, full: bool, precision: float) -> Affine:
    """Minimises Σ NLL + precision · (‖T W − I‖² + ‖b‖²) / 2, which is convex. T is the fitted temperature."""
    temperature, classes = fit_temperature(log_probs, labels)[0], log_probs.shape[1]
    inputs = log_probs.double() / temperature
    identity = (torch.eye(classes) if full else torch.ones(classes)).double()
    change, bias = torch.zeros_like(identity, requires_grad=True), inputs.new_zeros(classes, requires_grad=True)
    optimizer = torch.optim.LBFGS([change, bias], max_iter=500, history_size=10, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        optimizer.zero_grad()
        prior = precision * (change.square().sum() + bias.square().sum()) / 2
        loss = functional.nll_loss(_affine(inputs, identity + change, bias), labels) + prior / len(labels)
        loss.backward()
        return loss

    optimizer.step(objective)
    return Affine((identity + change.detach()) / temperature, bias.detach(), precision)


def choose_precision(log_probs: Tensor, labels: Tensor, full: bool) -> float:
    """The firmest prior whose cross-validated NLL is within one standard error of the best."""
    # Not stratified: folds that shared the split's chance excess of a class would reward learning it.
    rows = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))[:_ROWS_TO_CHOOSE_ON]
    log_probs, labels = log_probs[rows], labels[rows]
    if len(labels) < _FOLDS:
        return _PRECISIONS[0]
    fold = torch.arange(len(labels)) % _FOLDS

    def held_out_nll(precision: float) -> Iterator[Tensor]:
        for held in (fold == index for index in range(_FOLDS)):
            calibrator = fit_affine(log_probs[~held], labels[~held], full, precision)
            yield functional.nll_loss(calibrator(log_probs[held]), labels[held], reduction="none")

    losses: dict[float, Tensor] = {}
    for precision in _PRECISIONS:
        losses[precision] = torch.cat(list(held_out_nll(precision)))
        best = min(losses.values(), key=torch.mean)
        # The firmest priors all give nearly the temperature's answer, so only a clear rise ends the search.
        if losses[precision].mean() > 1.01 * best.mean():
            break
    excess = {precision: loss - best for precision, loss in losses.items()}
    return max(precision for precision, each in excess.items() if each.mean() <= each.std() / math.sqrt(len(each)))
