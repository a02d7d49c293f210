"""`training.*`: options that combine with any method. PGD adversarial training is from Madry et al. 2018."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn

from calib_lightning.attacks import Budget, Pgd
from calib_lightning.base import (
    PerSampleRNG,
    Settings,
    Share,
    Target,
    UserError,
    describe_value,
    expecting_of_user_code,
    function_from_target,
    quote_names,
    seeded,
)
from calib_lightning.contracts import Loss, Transform
from calib_lightning.data import require_pixels
from calib_lightning.training.augmentation import augmix, prime


class TrainingOptions(Settings):
    """The settings `training.*`: the loss, strong augmentation, adversarial training and early stopping."""

    pgd_budget: Annotated[Budget, Field(le=1)] = 0
    pgd_steps: PositiveInt = 7
    label_smoothing: Share = 0
    focal_gamma: NonNegativeFloat = 0
    mixup_alpha: NonNegativeFloat = 0
    augmix: bool = False
    augmix_consistency: NonNegativeFloat = 12
    prime: Annotated[float, Field(ge=0, le=1)] = 0
    class_weights: Literal["balanced"] | list[PositiveFloat] | None = None
    loss: Target | None = None
    transform: Target | None = None
    patience: PositiveInt | None = None

    @model_validator(mode="after")
    def _refuse_conflicts(self) -> Self:
        losses = [name for name in ("loss", "label_smoothing", "focal_gamma") if getattr(self, name)]
        if len(losses) > 1:
            raise ValueError(f"{' and '.join(losses)} each replace the cross-entropy: choose one")
        if self.class_weights and self.loss:
            raise ValueError(
                "class_weights needs each image's loss, and your own loss gives only their mean: choose one"
            )
        if self.pgd_budget and self.mixup_alpha:
            raise ValueError("pgd_budget needs one right label to attack, and mixup_alpha gives two: choose one")
        if self.pgd_budget and self.augmix and self.augmix_consistency:
            raise ValueError(
                "pgd_budget trains on one attacked view of an image, and AugMix's consistency loss compares three: "
                "set training.augmix_consistency=0"
            )
        return self

    @property
    def augments_strongly(self) -> bool:
        """Whether training uses AugMix, PRIME or a user's transform."""
        return bool(self.augmix or self.prime or self.transform)

    @property
    def attack(self) -> Pgd:
        """The attack of adversarial training."""
        # Together the steps can cross the ball from any start, with a little to spare.
        return Pgd(
            kind="pgd", budgets=[self.pgd_budget], limit=None, steps=self.pgd_steps, step_size=2.5 / self.pgd_steps
        )

    def weights_of_classes(self, labels: np.ndarray, classes: list[str]) -> Tensor | None:
        """Return the class weights [K], if any. They average 1 over `labels`, to keep the learning rate's scale."""
        if self.class_weights is None:
            return None
        counts = np.bincount(labels, minlength=len(classes))
        weights = 1 / np.maximum(counts, 1) if self.class_weights == "balanced" else np.array(self.class_weights)
        if len(weights) != len(classes):
            raise UserError(
                f"training.class_weights has {len(weights)} weights, for the {len(classes)} classes "
                f"{quote_names(classes)}"
            )
        return torch.from_numpy(weights / weights[labels].mean()).float()

    def make_loss(self, classes: int, device: torch.device) -> Loss | None:
        """Build the user's own loss, if any, and try it on random logits."""
        if self.loss is None:
            return None
        with seeded(0), torch.enable_grad():
            loss = _move_to(device, function_from_target(self.loss.config, "training.loss"))
            with expecting_of_user_code(
                f"training.loss._target_={self.loss.target} must take (logits, labels) to a scalar loss"
            ):
                logits = torch.randn(classes + 1, classes, device=device, requires_grad=True)
                labels = torch.arange(classes + 1, device=device) % classes
                value = loss(logits + 0, labels)  # Not the leaf itself, which a loss could not change in place.
                if not isinstance(value, Tensor) or value.numel() != 1 or not value.requires_grad:
                    raise UserError(f"it gave {describe_value(value)}, and must give the batch's mean, with a gradient")
                if isinstance(loss, nn.Module) and any(parameter.requires_grad for parameter in loss.parameters()):
                    raise UserError("it has parameters to train: freeze them, or make it part of a method")
        return loss

    def make_transform(self, pixels: Tensor) -> Transform | None:
        """Build the user's own transform, if any, and try it on `pixels`."""
        if self.transform is None:
            return None
        with seeded(0):
            transform = _move_to(pixels.device, function_from_target(self.transform.config, "training.transform"))
            with expecting_of_user_code(
                f"training.transform._target_={self.transform.target} must take pixels in [0, 1] to pixels"
            ):
                require_pixels(transform(pixels.clone()), pixels)
        return transform

    @property
    def view_count(self) -> int:
        """How many versions of each image a training step takes through the network."""
        return 3 if self.augmix and self.augmix_consistency else 1

    def views(self, pixels: Tensor) -> Tensor:
        """Return the versions [V, N, C, H, W] of a batch that a step trains on, with any AugMix and PRIME.

        The loss is taken on the first. AugMix's consistency loss makes any others agree with it.
        """
        if self.view_count > 1:
            return torch.stack([pixels, self._augment(pixels), self._augment(pixels)])
        return self._augment(pixels)[None]

    def _augment(self, pixels: Tensor) -> Tensor:
        if self.augmix:
            pixels = augmix(pixels)
        if self.prime:
            pixels = prime(pixels, self.prime)
        return pixels

    def attacked(self, network: nn.Module, pixels: Tensor, labels: Tensor, seed: int) -> Tensor:
        """Return `pixels`, attacked if training is adversarial. `network` gives logits."""
        if not self.pgd_budget:
            return pixels
        was_training = network.training
        try:
            # In evaluation mode, so that the attack's passes neither use dropout nor move BatchNorm's statistics.
            rng = PerSampleRNG(seed, torch.arange(len(pixels), device=pixels.device))
            return self.attack.craft(network.eval(), pixels, labels, self.pgd_budget, rng).candidates[0]
        finally:
            network.train(was_training)


def _move_to(device: torch.device, function: Callable[..., Any]) -> Callable[..., Any]:
    """Move a module to the device, and leave a plain function as it is."""
    return function.to(device) if isinstance(function, nn.Module) else function
