"""Temperature and vector scaling (Guo et al. 2017), Dirichlet calibration (Kull et al. 2019), and users' own."""

import copy
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import scipy
import torch
from torch import Tensor, nn
from torch.nn import functional

from calib_lightning.base import (
    TARGET,
    Target,
    UserError,
    call_target,
    describe_value,
    expecting_of_user_code,
    limits,
    seeded,
    target_label,
)
from calib_lightning.contracts import Calibrator
from calib_lightning.metrics import Z_95
from calib_lightning.models import refuse_probabilities

_LOWEST_TEMPERATURE = 0.01
_HIGHEST_TEMPERATURE = 100.0

_PRIOR_PRECISIONS = (1e6, 1e4, 1e3, 1e2, 10.0, 1.0, 0.1)  # Those that cross-validation tries, the firmest first.
_TRIAL_ROWS_PER_CLASS = 8
_CROSS_VALIDATION_FOLDS = 4
_CROSS_VALIDATION_ROWS = 10_000  # The most images that cross-validation uses.


class Temperature(nn.Module):
    """A fitted temperature T, which takes log-probabilities z [N, K] to log softmax(z / T)."""

    temperature: Tensor

    def __init__(self, temperature: float, warning: str | None = None) -> None:
        super().__init__()
        self.metadata = {"temperature": temperature}
        self.warnings = [warning] if warning else []
        self.register_buffer("temperature", torch.tensor(temperature))

    def forward(self, log_probs: Tensor) -> Tensor:
        return (log_probs / self.temperature).log_softmax(-1)


def fit_temperature(logits: Tensor, labels: Tensor) -> tuple[float, str | None]:
    """Return the temperature T with the lowest NLL on `logits` [N, K], and a warning if the data cannot settle it.

    The NLL is convex in 1/T, so its slope has at most one root.
    """
    margins = logits.double() - logits.double().gather(1, labels[:, None])
    if (margins <= 0).all():
        # The NLL then falls all the way to T = 0, which would make the first mistake on new data ruinous.
        return 1.0, "no validation image is wrong, so no temperature can be fitted and it stays at 1"

    def slope(log_temperature: float) -> float:
        """Return −∂NLL / ∂(1/T) = −mean Σₖ pₖ (zₖ − z_label), which has the sign of the NLL's slope in T."""
        return -((margins / math.exp(log_temperature)).softmax(1) * margins).sum(1).mean().item()

    low = math.log(_LOWEST_TEMPERATURE)
    high = math.log(_HIGHEST_TEMPERATURE)
    if slope(low) < 0 < slope(high):
        temperature = math.exp(scipy.optimize.brentq(slope, low, high))
        warning = None
    else:
        temperature = _HIGHEST_TEMPERATURE if slope(high) <= 0 else _LOWEST_TEMPERATURE
        warning = f"the temperature hit its bound of {temperature:g}: do not trust it"
    if temperature < 1 and _fisher_information(margins / temperature) < Z_95**2:
        # The 95% interval of 1/T reaches zero. One narrow mistake gives a T as ruinous as none does.
        is_mostly_wrong = (margins.amax(1) > 0).double().mean() > 0.5
        reason = "the model is too near to guessing" if is_mostly_wrong else "too few validation images are wrong"
        return 1.0, f"{reason} to support a temperature below 1, so it stays at 1"
    return temperature, warning


def _fisher_information(logits: Tensor) -> float:
    """Return the Fisher information about log T in labels for the scaled `logits` z [N, K].

        I = Σₙ Σₖ pₙₖ (zₙₖ − z̄ₙ)²,   where p = softmax z and z̄ₙ = Σₖ pₙₖ zₙₖ

    At the fitted T, it is one over the variance of log T.
    """
    probabilities = logits.softmax(1)
    deviations = logits - (probabilities * logits).sum(1, keepdim=True)
    return (probabilities * deviations.square()).sum().item()


def _affine(log_probs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Return log softmax(W z + b) of log-probabilities z [N, K]. `weight` is W [K, K], or its diagonal [K]."""
    scaled = log_probs * weight if weight.ndim == 1 else log_probs @ weight.T
    return (scaled + bias).log_softmax(-1)


class Affine(nn.Module):
    """A fitted map from log-probabilities z [N, K] to log softmax(W z + b). `weight` is W [K, K], or its diagonal."""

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
    """Fit an affine calibrator, with a `full` or a diagonal matrix W, under a prior centred on temperature scaling.

    It minimises Σ NLL + precision · (‖T W − I‖² + ‖b‖²) / 2, which is convex. T is the fitted temperature.
    """
    temperature, _ = fit_temperature(log_probs, labels)
    classes = log_probs.shape[1]
    inputs = log_probs.double() / temperature
    identity = (torch.eye(classes) if full else torch.ones(classes)).double()
    change = torch.zeros_like(identity, requires_grad=True)  # T W − I
    bias = inputs.new_zeros(classes, requires_grad=True)
    optimizer = torch.optim.LBFGS([change, bias], max_iter=500, history_size=10, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        optimizer.zero_grad()
        prior = precision * (change.square().sum() + bias.square().sum()) / 2
        loss = functional.nll_loss(_affine(inputs, identity + change, bias), labels) + prior / len(labels)
        loss.backward()
        return loss

    optimizer.step(objective)
    return Affine((identity + change.detach()) / temperature, bias.detach(), precision)


def choose_prior_precision(log_probs: Tensor, labels: Tensor, full: bool) -> float:
    """Return the precision of the firmest prior whose cross-validated NLL is within one standard error of the best."""
    # Not stratified: folds that shared the split's chance excess of a class would reward learning it.
    rows = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))[:_CROSS_VALIDATION_ROWS]
    log_probs = log_probs[rows]
    labels = labels[rows]
    if len(labels) < _CROSS_VALIDATION_FOLDS:
        return _PRIOR_PRECISIONS[0]
    fold_of_row = torch.arange(len(labels)) % _CROSS_VALIDATION_FOLDS

    def held_out_nll(precision: float) -> Iterator[Tensor]:
        """Yield the NLL of each fold's images, under a calibrator that was fitted on the other folds."""
        for fold in range(_CROSS_VALIDATION_FOLDS):
            held_out = fold_of_row == fold
            calibrator = fit_affine(log_probs[~held_out], labels[~held_out], full, precision).to(log_probs.dtype)
            yield functional.nll_loss(calibrator(log_probs[held_out]), labels[held_out], reduction="none")

    losses: dict[float, Tensor] = {}
    for precision in _PRIOR_PRECISIONS:
        losses[precision] = torch.cat(list(held_out_nll(precision)))
        best = min(losses.values(), key=torch.mean)
        # The firmest priors all give nearly the temperature's answer, so only a clear rise ends the search.
        if losses[precision].mean() > 1.01 * best.mean():
            break
    excesses = {precision: loss - best for precision, loss in losses.items()}
    return max(
        precision for precision, excess in excesses.items() if excess.mean() <= excess.std() / math.sqrt(len(excess))
    )


class PriorShift(nn.Module):
    """A calibrator, and then the move to another class prior: p′ ∝ p · q / π, with the `ratio` q / π [K]."""

    log_ratio: Tensor

    def __init__(self, calibrator: nn.Module, ratio: Sequence[float]) -> None:
        super().__init__()
        self.calibrator = calibrator
        self.register_buffer("log_ratio", torch.tensor(ratio).log())

    def forward(self, log_probs: Tensor) -> Tensor:
        return (self.calibrator(log_probs) + self.log_ratio).log_softmax(-1)


def without_prior_shift(calibrator: nn.Module) -> nn.Module:
    return calibrator.calibrator if isinstance(calibrator, PriorShift) else calibrator


def check_calibrators(choices: Sequence[str | Target], classes: int) -> None:
    """Refuse Dirichlet calibration for more classes than it can take, and a user's own that fails on made-up rows."""
    if "dirichlet" in choices and classes > limits.DIRICHLET_CLASSES:
        raise UserError(
            "the dirichlet calibrator fits a weight for each pair of classes, so it takes up to "
            f"{limits.DIRICHLET_CLASSES} of them, not {classes}: use vector"
        )
    for choice in choices:
        if isinstance(choice, Target):
            labels = torch.arange(_TRIAL_ROWS_PER_CLASS * classes) % classes
            noise = torch.randn(len(labels), classes, generator=torch.Generator().manual_seed(0))
            CustomCalibrator(choice.config, (noise + functional.one_hot(labels)).log_softmax(1), labels)


def calibrator_name(choice: str | Target) -> str:
    """Return what a calibrator adds to a predictor's name. A user's own is named for its class."""
    return target_label(choice.target) if isinstance(choice, Target) else choice


def calibrator_from_state(state: dict[str, Tensor], config: dict[str, Any] | None = None) -> nn.Module:
    """Rebuild a fitted calibrator from its state dict and, for a user's own, its `config`. An empty one is none."""
    if config:
        return CustomCalibrator(config, state["log_probs"], state["labels"])
    if not state:
        return nn.Identity()
    if "temperature" in state:
        return Temperature(state["temperature"].item())
    return Affine(state["weight"], state["bias"])


class CustomCalibrator(nn.Module):
    """A calibrator that a `_target_` names, fitted on log-probabilities [N, K] and labels [N].

    Its state is those rows, from which it is fitted again wherever it is loaded. So nothing of the user's is pickled,
    and it may keep what it learns in any form, such as an estimator of scikit-learn's.
    """

    def __init__(self, config: dict[str, Any], log_probs: Tensor, labels: Tensor) -> None:
        super().__init__()
        self.config = config
        self._rows = {"log_probs": log_probs.cpu().contiguous(), "labels": labels.cpu().contiguous()}
        with seeded(0):
            calibrator = call_target(config, "method.calibrators")
            name = f"the calibrator {config[TARGET]}"
            if not isinstance(calibrator, Calibrator):
                raise UserError(f"{name} must have fit(log_probs, labels)")
            with expecting_of_user_code(f"{name} must fit on log-probabilities [N, K] and labels [N]"):
                self.fitted = Calibration.fit(calibrator, *self._rows.values()).module
        self.has_gradient = False
        with suppress(RuntimeError), torch.enable_grad():  # NumPy refuses a tensor that needs a gradient.
            inputs = self._rows["log_probs"][:_TRIAL_ROWS_PER_CLASS].clone().requires_grad_()
            self.has_gradient = bool(torch.autograd.grad(self(inputs)[:, 0].sum(), inputs)[0].any())

    def forward(self, log_probs: Tensor) -> Tensor:
        return self.fitted(log_probs)

    def state_dict(self, *_: Any, **__: Any) -> dict[str, Tensor]:  # type: ignore[override]
        return self._rows

    def cross_validated_nll(self) -> float:
        """Return the NLL of its rows, each under a fit on others. Its own would flatter a flexible calibrator."""
        log_probs, labels = self._rows.values()
        folds = torch.arange(len(labels)) % _CROSS_VALIDATION_FOLDS
        losses = []
        for held_out in (folds == fold for fold in folds.unique()):
            calibrator = CustomCalibrator(self.config, log_probs[~held_out], labels[~held_out])
            losses.append(functional.nll_loss(calibrator(log_probs[held_out]), labels[held_out], reduction="none"))
        return torch.cat(losses).double().mean().item()


class TemperatureScaling:
    """The calibrator that fits one temperature for all classes."""

    def fit(self, log_probs: Tensor, labels: Tensor) -> Temperature:
        return Temperature(*fit_temperature(log_probs, labels))


@dataclass(frozen=True)
class AffineScaling:
    """Dirichlet calibration if its matrix is `full`, and otherwise vector scaling."""

    full: bool

    def fit(self, log_probs: Tensor, labels: Tensor) -> Affine:
        if self.full:
            check_calibrators(["dirichlet"], log_probs.shape[1])
        return fit_affine(log_probs, labels, self.full, choose_prior_precision(log_probs, labels, self.full))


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
    def of(cls, choice: str | Target, log_probs: Tensor, labels: Tensor) -> Self:
        """Fit the calibrator that a setting names on log-probabilities [N, K] and labels [N]."""
        if not isinstance(choice, Target):
            return cls.fit(CALIBRATORS[choice], log_probs, labels)
        return cls(CustomCalibrator(choice.config, log_probs, labels), {}, [])

    @classmethod
    def fit(cls, calibrator: Calibrator, log_probs: Tensor, labels: Tensor) -> Self:
        """Fit the calibrator on log-probabilities [N, K] and labels [N], and check what a user's own one returns."""
        with torch.enable_grad():
            module = calibrator.fit(log_probs.clone(), labels.clone())
        if isinstance(module, Temperature | Affine):
            return cls(module, module.metadata, module.warnings)
        expected = (
            f"{type(calibrator).__name__}.fit must return an nn.Module from log-probabilities [N, K] to logits [N, K]"
        )
        if not isinstance(module, nn.Module):
            raise UserError(f"{expected}, not {describe_value(module)}")
        with expecting_of_user_code(expected), torch.no_grad():
            module = copy.deepcopy(module).requires_grad_(False).eval()
            logits = module(log_probs.clone())
            if getattr(logits, "shape", None) != log_probs.shape:
                raise UserError(f"for {describe_value(log_probs)} it gave {describe_value(logits)}")
            refuse_probabilities(logits)
        return cls(nn.Sequential(module, nn.LogSoftmax(-1)), {}, [])
