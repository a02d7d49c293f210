"""The values of `optimizer=`."""

from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat

from calib_lightning import models
from calib_lightning.base import Settings, Share, Target, UserError, call_target, describe_value, target_label

if TYPE_CHECKING:  # These settings are checked before torch is imported.
    from torch import nn
    from torch.optim import Optimizer

# `optimizer.lr=auto`, by what is trained. experiments/finetuning_rates.py compares those for pretrained weights.
_AUTO_RATES = {
    "sgd": {"scratch": 0.05, "pretrained": 1e-3, "head": 5e-3},
    "adam": {"scratch": 1e-3, "pretrained": 1e-4, "head": 1e-3},
}
_NEW_HEAD_FACTOR = 10  # How much faster a new head learns than the pretrained weights under it.


def with_auto_rates(values: dict[str, Any]) -> dict[str, Any]:
    """Return a run's settings with each `auto` of the optimiser replaced. Rates from scratch ruin good weights."""
    optimizer = values.get("optimizer")
    model = values.get("model", {})
    if not (isinstance(optimizer, dict) and isinstance(model, dict)):
        return values
    if model.get("finetune") == "head":
        regime = "head"
    elif model.get("pretrained") or (model.get("weights") and model.get("kind") != "vit"):
        regime = "pretrained"
    else:
        regime = "scratch"
    auto_values: dict[str, float] = {"head_lr_factor": 1}
    if optimizer.get("lr") == "auto" and optimizer.get("name") in _AUTO_RATES:
        auto_values["lr"] = _AUTO_RATES[optimizer["name"]][regime]
        if regime == "pretrained":
            auto_values["head_lr_factor"] = _NEW_HEAD_FACTOR
    replaced = {key: value for key, value in auto_values.items() if optimizer.get(key) == "auto"}
    return values | {"optimizer": optimizer | replaced}


class _Optimizer(Settings):
    """The settings that all optimisers have.

    Each subclass also has `build`, and `state_vectors`: how many tensors of state it keeps for each parameter.
    """

    name: str
    lr: PositiveFloat | None
    head_lr_factor: PositiveFloat

    @property
    def label(self) -> str:
        """The name of the baseline that it trains."""
        return self.name

    def groups(self, network: "nn.Module") -> list[dict[str, Any]]:
        """Group the trainable parameters by the factor that multiplies their scheduled learning rate."""
        parts = models.networks_in(network)
        heads = [part.backbone.get_submodule(head) for part in parts for head in part.heads]
        head_parameters = {parameter for head in heads for parameter in head.parameters()}
        by_factor: dict[float, list[nn.Parameter]] = {}
        for parameter in network.parameters():
            if parameter.requires_grad:
                factor = self.head_lr_factor if parameter in head_parameters else 1.0
                by_factor.setdefault(factor, []).append(parameter)
        return [{"params": parameters, "factor": factor} for factor, parameters in by_factor.items()]


class Sgd(_Optimizer):
    """`optimizer=sgd`: stochastic gradient descent, with optional momentum."""

    name: Literal["sgd"]
    lr: PositiveFloat
    weight_decay: NonNegativeFloat
    momentum: Share
    nesterov: bool
    state_vectors: ClassVar[int] = 1

    def build(self, network: "nn.Module", fused: bool) -> "Optimizer":
        from torch.optim import SGD

        nesterov = self.nesterov and self.momentum > 0
        return SGD(
            self.groups(network),
            self.lr,
            self.momentum,
            weight_decay=self.weight_decay,
            nesterov=nesterov,
            fused=fused or None,
        )


class Adam(_Optimizer):
    """`optimizer=adam`: Adam, or AdamW if the weight decay is `decoupled`."""

    name: Literal["adam"]
    lr: PositiveFloat
    weight_decay: NonNegativeFloat
    betas: tuple[Share, Share]
    decoupled: bool
    state_vectors: ClassVar[int] = 2

    def build(self, network: "nn.Module", fused: bool) -> "Optimizer":
        from torch import optim

        adam = optim.AdamW if self.decoupled else optim.Adam
        return adam(self.groups(network), self.lr, self.betas, weight_decay=self.weight_decay, fused=fused or None)


class CustomOptimizer(_Optimizer, Target):
    """`optimizer=custom`: any torch optimiser. Any further `+optimizer.x=` goes to its constructor."""

    name: Literal["custom"]
    lr: PositiveFloat | None
    state_vectors: ClassVar[int] = 2  # A guess, for the estimate of memory.

    @property
    def label(self) -> str:
        return target_label(self.target)

    def build(self, network: "nn.Module", fused: bool) -> "Optimizer":
        from torch.optim import Optimizer

        config = self.config
        if self.lr:
            config = config | {"lr": self.lr}
        optimizer = call_target(config, "optimizer", self.groups(network))
        if not isinstance(optimizer, Optimizer):
            raise UserError(
                f"optimizer._target_={self.target} must make a torch Optimizer, not {describe_value(optimizer)}"
            )
        return optimizer


OptimizerSettings = Annotated[Sgd | Adam | CustomOptimizer, Field(discriminator="name")]
