"""What a part of your own must look like to run beside ours, which keep the same contracts.

N counts images, K classes and M members. Pixels are floats [N, C, H, W] in [0, 1], not normalised. A model is any
`nn.Module` from pixels to logits [N, K]. A training method is a subclass of `calib_lightning.Classifier`, and an attack
is any attack object of foolbox.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol, runtime_checkable

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor, nn


class Shift(Protocol):
    """A function that changes test images. If it has a parameter `ids`, it also gets their rows in the data, [N]."""

    def __call__(self, pixels: Tensor, /) -> Tensor: ...


class Score(Protocol):
    """A function from the members' logits [M, N, K] to an uncertainty [N], which is higher when they are less sure.

    As `+scores.NAME._target_=`, it also gets the first member's `features` [N, D] if it has a parameter of that name.
    If it has `fit`, that is first called with those of `logits`, `features` and `labels` of training images that it
    names. A bundle holds those of its attributes that are tensors.
    """

    def __call__(self, logits: Tensor, /) -> Tensor: ...


class Metric(Protocol):
    """A function from probabilities [N, K] and labels [N] to a number. It may be written for NumPy or for torch."""

    def __call__(self, probabilities: np.ndarray, labels: np.ndarray, /) -> float: ...


@runtime_checkable
class Calibrator(Protocol):
    """An object that learns a correction from log-probabilities [N, K] and labels [N] of validation images."""

    def fit(self, log_probs: Tensor, labels: Tensor) -> nn.Module:
        """Return a module from log-probabilities [N, K] to corrected logits [N, K]."""


class Loss(Protocol):
    """A function from logits [N, K] and labels [N] to the mean loss of the batch, as a scalar with a gradient."""

    def __call__(self, logits: Tensor, labels: Tensor, /) -> Tensor: ...


class Transform(Protocol):
    """A function that augments a batch of training pixels."""

    def __call__(self, pixels: Tensor, /) -> Tensor: ...
