"""The values of `optimizer=`."""

from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import nn

from calib_lightning.base import Settings, Share, Target, UserError, call, describe, label_of
from calib_lightning.models import networks_in

# `optimizer.lr=auto`, by what is trained. experiments/finetuning_rates.py compares those for pretrained weights.
_RATES = {
    "sgd": {"scratch": 0.05, "pretrained": 1e-3, "head": 5e-3},
    "adam": {"scratch": 1e-3, "pretrained": 1e-4, "head": 1e-3},
}
_NEW_HEAD_FACTOR = 10


def with_auto_rates(optimizer: dict[str, Any], model: dict[str, Any]) -> dict[str, Any]:
    """Returns the optimiser's settings with each `auto` replaced. Rates for training from scratch ruin good weights."""
    has_weights = model.get("pretrained") or (model.get("weights") and model.get("kind") != "vit")
    trained = "head" if model.get("finetune") == "head" else "pretrained" if has_weights else "scratch"
    chosen: dict[str, float] = {"head_lr_factor": 1}
    if optimizer.get("lr") == "auto" and optimizer.get("name") in _RATES:
        chosen["lr"] = _RATES[optimizer["name"]][trained]
        if trained == "pretrained":
            chosen["head_lr_factor"] = _NEW_HEAD_FACTOR
    return optimizer | {key: rate for key, rate in chosen.items() if optimizer.get(key) == "auto"}


class _Optimizer(Settings):
    name: str
    lr: PositiveFloat | None
    head_lr_factor: PositiveFloat

    @property
    def label(self) -> str:
        """The name of the baseline that it trains."""
        return self.name

    def groups(self, network: nn.Module) -> list[dict[str, Any]]:
        """The trainable parameters, each group with the factor by which it multiplies the scheduled rate."""
        heads = [each.backbone.get_submodule(head) for each in networks_in(network) for head in each.heads]
        in_head = {parameter for head in heads for parameter in head.parameters()}
        by_factor: dict[float, list[nn.Parameter]] = {}
        for parameter in network.parameters():
            if parameter.requires_grad:
                by_factor.setdefault(self.head_lr_factor if parameter in in_head else 1.0, []).append(parameter)
        return [{"params": parameters, "factor": factor} for factor, parameters in by_factor.items()]


class Sgd(_Optimizer):
    name: Literal["sgd"]
    lr: PositiveFloat
    weight_decay: NonNegativeFloat
    momentum: Share
    nesterov: bool
    state_vectors: ClassVar[int] = 1

    def build(self, network: nn.Module, fused: bool) -> torch.optim.Optimizer:
        nesterov = self.nesterov and self.momentum > 0
        return torch.optim.SGD(
            self.groups(network),
            self.lr,
            self.momentum,
            weight_decay=self.weight_decay,
            nesterov=nesterov,
            fused=fused or None,
        )


class Adam(_Optimizer):
    name: Literal["adam"]
    lr: PositiveFloat
    weight_decay: NonNegativeFloat
    betas: tuple[Share, Share]
    decoupled: bool
    state_vectors: ClassVar[int] = 2

    def build(self, network: nn.Module, fused: bool) -> torch.optim.Optimizer:
        adam = torch.optim.AdamW if self.decoupled else torch.optim.Adam
        return adam(self.groups(network), self.lr, self.betas, weight_decay=self.weight_decay, fused=fused or None)


class CustomOptimizer(_Optimizer, Target):
    """Any further `+optimizer.x=` goes to its constructor."""

    name: Literal["custom"]
    lr: PositiveFloat | None
    state_vectors: ClassVar[int] = 2  # A guess, for the estimate of memory.

    @property
    def label(self) -> str:
        return label_of(self.target)

    def build(self, network: nn.Module, fused: bool) -> torch.optim.Optimizer:
        optimizer = call(self.config | ({"lr": self.lr} if self.lr else {}), "optimizer", self.groups(network))
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise UserError(f"optimizer._target_={self.target} must make a torch Optimizer, not {describe(optimizer)}")
        return optimizer


OptimizerSettings = Annotated[Sgd | Adam | CustomOptimizer, Field(discriminator="name")]
