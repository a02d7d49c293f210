"""A user's own training method: making it, and holding it to its contract."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import EarlyStopping
from torch import Tensor, nn

from calib_lightning.base import (
    TARGET,
    UserError,
    bind_target,
    copy_model,
    describe_value,
    expecting_of_user_code,
    seeded,
)
from calib_lightning.models import Network, make_method, refuse_probabilities
from calib_lightning.training.classifier import Classifier, TrainingRecipe

# The batches within which a weight must change. Accumulated gradients and float16's first overflows delay that.
_BATCHES_TO_CHANGE_A_WEIGHT = 100
# The `training.*` options that each method of `Classifier` applies.
_OPTIONS_BY_HOOK = {
    "loss": ("loss", "label_smoothing", "focal_gamma", "class_weights"),
    "training_loss": ("pgd_budget", "mixup_alpha", "augmix", "prime"),
}


@dataclass(frozen=True)
class CustomMethod:
    """A user's subclass of `Classifier` that has passed a trial."""

    config: dict[str, Any]  # Its `_target_` and arguments.
    keeps_network: bool  # Whether it predicts with the network as it was given. Its bundle then needs none of its code.

    @classmethod
    def tried_on(cls, config: dict[str, Any], network: Network, pixels: Tensor, classes: int) -> Self:
        """Build the class of `config` on a copy of `network`, and refuse it unless it takes `pixels` to logits."""
        name = f"method.{TARGET}={config[TARGET]}"
        must_subclass = f"{name} must be a subclass of calib_lightning.Classifier"
        network = copy_model(network)
        architecture_before = _describe_architecture(network)
        target = bind_target(config, "method").func
        if inspect.isclass(target) and not issubclass(target, Classifier):
            raise UserError(must_subclass)
        method = make_method(config, network, 0)
        if not isinstance(method, Classifier):
            raise UserError(f"{must_subclass}, and gave {describe_value(method)}")
        if "_recipe" not in vars(method):
            raise UserError(f"{name} must call super().__init__(network)")
        with expecting_of_user_code(f"{name} must have training_step(self, batch, batch_idx)"):
            signature = inspect.signature(method.training_step)
            arguments = ["batch", "batch_idx"] if len(signature.parameters) > 1 else ["batch"]
            signature.bind(*arguments)
        inputs = "the features [N, D] of model.finetune=head" if network.frozen_backbone else "N images"
        with (
            expecting_of_user_code(f"{name} must take {inputs} to logits [N, K], and in member_logits to [M, N, K]"),
            torch.no_grad(),
        ):
            logits = method.eval().to(pixels.device).member_logits(pixels)
            shape = (len(pixels), classes)
            if not isinstance(logits, Tensor) or logits.shape[1:] != shape:
                raise UserError(f"for N, K = {shape}, member_logits gave {describe_value(logits)}")
            refuse_probabilities(logits)
        inherits_prediction = all(
            getattr(type(method), hook) is getattr(Classifier, hook) for hook in ("forward", "member_logits")
        )
        keeps_network = (
            inherits_prediction and method.network is network and _describe_architecture(network) == architecture_before
        )
        if has_posterior(target):
            with expecting_of_user_code(f"{name} must have sample(seed), which gives parameters by name"):
                _check_draw(method, draw_weights(method, 0), keeps_network)
        return cls(config, keeps_network)

    def stops_early(self, network: Network, seed: int) -> bool:
        """Tell whether the class brings an `EarlyStopping` of its own."""
        callbacks = make_method(self.config, copy_model(network), seed).configure_callbacks()
        if not isinstance(callbacks, Sequence):
            callbacks = [callbacks]
        return any(isinstance(callback, EarlyStopping) for callback in callbacks)


def has_posterior(target: object) -> bool:
    """Tell whether a user's class has `sample(self, seed)`. Another method of that name may mean anything."""
    sample = getattr(target, "sample", Classifier.sample)
    return (
        sample is not Classifier.sample
        and callable(sample)
        and list(inspect.signature(sample).parameters)[1:] == ["seed"]
    )


@torch.no_grad()
def draw_weights(method: Classifier, seed: int) -> dict[str, Tensor]:
    with seeded(seed):
        return method.sample(seed)


class FirstSteps(Callback):
    """A callback that stops a user's method once its first steps show that it trains nothing, or ignores a setting."""

    def __init__(self, method: Classifier, recipe: TrainingRecipe) -> None:
        self._name = type(method).__name__
        self._recipe = recipe
        self._tensor_names = set(method.state_dict())
        self._initial_norms: Tensor | None = None  # Of each parameter before training. None once one has changed.

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if changed := pl_module.state_dict().keys() ^ self._tensor_names:
            raise UserError(f"{self._name} must make its layers in __init__, and {min(changed)} came or went later")
        self._initial_norms = _parameter_norms(pl_module) if trainer.current_epoch == 0 else None

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        if loss.numel() != 1 or not loss.requires_grad:
            description = describe_value(loss)
            if not loss.requires_grad:
                description += " with no gradient"
            raise UserError(f"{self._name}'s loss must be a scalar tensor with a gradient, not {description}")

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._initial_norms is None:
            return
        if batch_idx == 0:
            self._check_first_step(pl_module, outputs)
        if not torch.equal(self._initial_norms, _parameter_norms(pl_module)):
            self._initial_norms = None
        elif trainer.is_last_batch or batch_idx == _BATCHES_TO_CHANGE_A_WEIGHT:
            raise UserError(
                f"{self._name}'s steps change no weight: manual optimisation must step its optimiser itself"
            )

    def _check_first_step(self, method: LightningModule, outputs: Any) -> None:
        """Refuse a step that returned no loss, or did not call the hook that applies an option that is set."""
        if method.automatic_optimization and not (isinstance(outputs, Mapping) and "loss" in outputs):
            raise UserError(f"{self._name}.training_step must return the loss, or set automatic_optimization = False")
        for hook, options in _OPTIONS_BY_HOOK.items():
            if hook in self._recipe.used:
                continue
            for option in options:
                if getattr(self._recipe.options, option):
                    raise UserError(f"training.{option} has no effect unless {self._name} calls Classifier.{hook}")


def _check_draw(method: Classifier, weights: object, keeps_network: bool) -> None:
    """Refuse a draw unless it is new values for parameters that the method predicts with."""
    if not isinstance(weights, Mapping) or not weights:
        raise UserError(f"it gave {describe_value(weights)}")
    parameters = dict(method.network.named_parameters("network") if keeps_network else method.named_parameters())
    for name, value in weights.items():
        if name not in parameters:
            raise UserError(
                f"it gave {name!r}, and the names are those of named_parameters(), such as {min(parameters)!r}"
            )
        if getattr(value, "shape", None) != parameters[name].shape:
            raise UserError(f"for {name}, of shape {list(parameters[name].shape)}, it gave {describe_value(value)}")


def _describe_architecture(network: nn.Module) -> list[object]:
    """Return a description that differs once a layer, a hook, a `forward` or a tensor's shape has changed."""
    layers = [
        (type(module), len(module._forward_hooks), len(module._forward_pre_hooks), "forward" in vars(module))
        for module in network.modules()
    ]
    return [repr(network), layers, [(name, tensor.shape) for name, tensor in network.state_dict().items()]]


def _parameter_norms(module: nn.Module) -> Tensor:
    """Return the L1 norm of each parameter."""
    return torch.stack([parameter.detach().abs().sum().float() for parameter in module.parameters()])
