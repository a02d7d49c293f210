"""A predictor's features: what the last layer of its first member receives."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from calib_lightning.models import FrozenBackbone, as_logits, pool_head_inputs
from calib_lightning.predictors.members import ModuleRunner


@dataclass(frozen=True)
class FeatureScore:
    """An uncertainty score [N] that reads the members' logits [M, N, K] and the predictor's features [N, D]."""

    score: Callable[[Tensor, Tensor], Tensor]


class FeatureTap:
    """A wrapper of `run` that keeps the `features` [N, D] of the first module that it runs.

    If that module calls no linear or convolutional layer with a row for each image, its outputs serve instead.
    """

    def __init__(self, run: ModuleRunner) -> None:
        self._run = run
        self.features: Tensor | None = None

    def __call__(self, module: nn.Module, pixels: Tensor) -> Tensor:
        if self.features is not None:
            return self._run(module, pixels)
        latest: tuple[Tensor, nn.Module] | None = None  # The input of the layer that was called last, and that layer.
        batches: list[Tensor] = []

        def before_a_layer(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            nonlocal latest
            latest = (inputs[0], layer) if inputs else None

        def after_a_batch(_module: nn.Module, inputs: tuple[Tensor, ...], outputs: Tensor) -> None:
            if not isinstance(module, FrozenBackbone) and latest and latest[0].shape[0] == inputs[0].shape[0]:
                batches.append(pool_head_inputs(*latest))
            else:
                batches.append(as_logits(outputs).flatten(1))

        with ExitStack() as hooks:
            for layer in module.modules():
                if isinstance(layer, nn.Linear | nn.Conv2d):
                    hooks.enter_context(layer.register_forward_pre_hook(before_a_layer))
            hooks.enter_context(module.register_forward_hook(after_a_batch))
            outputs = self._run(module, pixels)
        self.features = torch.cat(batches).float()
        return outputs
