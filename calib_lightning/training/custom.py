"""A user's own training method: making it, and holding it to its contract."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor, nn

from calib_lightning.base import TARGET, UserError, bind, copy_model, describe, expecting
from calib_lightning.models import Network, make_method, refuse_probabilities
from calib_lightning.training.classifier import Classifier, Recipe

_STEPS_TO_MOVE = 100  # Batches. Accumulated gradients and float16's first overflows both delay the first step.
_APPLIED_BY = {
    "loss": ("loss", "label_smoothing", "focal_gamma", "class_weights"),
    "training_loss": ("pgd_budget", "mixup_alpha", "augmix", "prime"),
}


@dataclass(frozen=True)
class CustomMethod:
    config: dict[str, Any]  # Its `_target_` and arguments.
    keeps_network: bool  # Whether it predicts with the network as it was given. Its bundle then needs none of its code.

    @classmethod
    def tried_on(cls, config: dict[str, Any], network: Network, pixels: Tensor, classes: int) -> Self:
        name, network = f"method.{TARGET}={config[TARGET]}", copy_model(network)
        expected, layers = f"{name} must be a subclass of calib_lightning.Classifier", _layers(network)
        if inspect.isclass(target := bind(config, "method").func) and not issubclass(target, Classifier):
            raise UserError(expected)
        if not isinstance(method := make_method(config, network, 0), Classifier):
            raise UserError(f"{expected}, and gave {describe(method)}")
        if "_recipe" not in vars(method):
            raise UserError(f"{name} must call super().__init__(network)")
        with expecting(f"{name} must have training_step(self, batch, batch_idx)"):
            signature = inspect.signature(method.training_step)
            signature.bind(*["batch", "batch_idx"][: max(1, len(signature.parameters))])
        inputs = "the features [N, D] of model.finetune=head" if network.frozen_backbone else "N images"
        with (
            expecting(f"{name} must take {inputs} to logits [N, K], and in member_logits to [M, N, K]"),
            torch.no_grad(),
        ):
            logits, shape = method.eval().to(pixels.device).member_logits(pixels), (len(pixels), classes)
            if not isinstance(logits, Tensor) or logits.shape[1:] != shape:
                raise UserError(f"for N, K = {shape}, member_logits gave {describe(logits)}")
            refuse_probabilities(logits)
        inherits = all(
            getattr(type(method), hook) is getattr(Classifier, hook) for hook in ("forward", "member_logits")
        )
        return cls(config, inherits and method.network is network and _layers(network) == layers)


def _layers(network: nn.Module) -> list[object]:
    """All that would show a change to its architecture."""
    parts = [
        (type(m), len(m._forward_hooks), len(m._forward_pre_hooks), "forward" in vars(m)) for m in network.modules()
    ]
    return [repr(network), parts, [(name, tensor.shape) for name, tensor in network.state_dict().items()]]


class FirstSteps(Callback):
    """Stops a method at once if its steps show that it would train nothing, or ignore a setting."""

    def __init__(self, method: Classifier, recipe: Recipe) -> None:
        self._name, self._recipe, self._tensors = type(method).__name__, recipe, set(method.state_dict())
        self._sums: Tensor | None = None  # Of each parameter before training, until one has moved.

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if added := pl_module.state_dict().keys() ^ self._tensors:
            raise UserError(f"{self._name} must make its layers in __init__, and {min(added)} came or went later")
        self._sums = _sums(pl_module) if trainer.current_epoch == 0 else None

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        if loss.numel() != 1 or not loss.requires_grad:
            found = describe(loss) + " with no gradient" * (not loss.requires_grad)
            raise UserError(f"{self._name}'s loss must be a scalar tensor with a gradient, not {found}")

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._sums is None:
            return
        if batch_idx == 0:
            self._check_first_step(pl_module, outputs)
        if not torch.equal(self._sums, _sums(pl_module)):
            self._sums = None
        elif trainer.is_last_batch or batch_idx == _STEPS_TO_MOVE:
            raise UserError(
                f"{self._name}'s steps change no weight: manual optimisation must step its optimiser itself"
            )

    def _check_first_step(self, method: LightningModule, outputs: Any) -> None:
        if method.automatic_optimization and not (isinstance(outputs, Mapping) and "loss" in outputs):
            raise UserError(f"{self._name}.training_step must return the loss, or set automatic_optimization = False")
        for hook, options in _APPLIED_BY.items():
            for option in options if hook not in self._recipe.used else ():
                if getattr(self._recipe.options, option):
                    raise UserError(f"training.{option} has no effect unless {self._name} calls Classifier.{hook}")


def _sums(module: nn.Module) -> Tensor:
    return torch.stack([parameter.detach().abs().sum().float() for parameter in module.parameters()])
