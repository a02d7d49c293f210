"""A predictor's features: what the last layer of its first member receives."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from calib_lightning.models import FrozenBackbone, as_logits, pooled
from calib_lightning.predictors.members import Run


@dataclass(frozen=True)
class FeatureScore:
    """An uncertainty [N] of the members' logits [M, N, K] and the predictor's features [N, D]."""

    score: Callable[[Tensor, Tensor], Tensor]


class FeatureTap:
    """Stands in for `run`, and keeps the `features` [N, D] of the first module that it runs.

    If that calls no linear or convolutional layer with a row for each image, its outputs serve instead.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self.features: Tensor | None = None

    def __call__(self, module: nn.Module, pixels: Tensor) -> Tensor:
        if self.features is not None:
            return self._run(module, pixels)
        latest: list[tuple[Tensor, nn.Module]] = []
        batches: list[Tensor] = []

        def before_a_layer(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            latest[:] = [(each, layer) for each in inputs[:1]]

        def after_a_batch(_module: nn.Module, inputs: tuple[Tensor, ...], outputs: Tensor) -> None:
            has_rows = not isinstance(module, FrozenBackbone) and latest and latest[0][0].shape[0] == inputs[0].shape[0]
            batches.append(pooled(*latest[0]) if has_rows else as_logits(outputs).flatten(1))

        with ExitStack() as hooks:
            for layer in module.modules():
                if isinstance(layer, nn.Linear | nn.Conv2d):
                    hooks.enter_context(layer.register_forward_pre_hook(before_a_layer))
            hooks.enter_context(module.register_forward_hook(after_a_batch))
            outputs = self._run(module, pixels)
        self.features = torch.cat(batches).float()
        return outputs
