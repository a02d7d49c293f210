"""BatchNorm statistics for weights that were averaged or drawn, and so never saw a batch."""

from collections.abc import Collection, Iterable

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm


def has_batchnorm(model: nn.Module) -> bool:
    """Return whether the model has a BatchNorm layer that keeps running statistics."""
    return bool(_batchnorm_layers(model))


def unchanged_batchnorm_layers(trained: nn.Module, initial: nn.Module) -> list[str]:
    """Return the names of the BatchNorm layers whose statistics training left as they were."""
    initial_layers = _batchnorm_layers(initial)

    def variance(layer: _BatchNorm) -> Tensor:
        return layer.get_buffer("running_var").cpu()

    return [
        name
        for name, layer in _batchnorm_layers(trained).items()
        if name in initial_layers and torch.equal(variance(layer), variance(initial_layers[name]))
    ]


def frozen_batchnorm_layers(model: nn.Module) -> list[str]:
    """Return the names of the BatchNorm layers whose statistics a step would not move, in the model's present mode."""
    return [name for name, layer in _batchnorm_layers(model).items() if not layer.training or layer.momentum == 0]


@torch.no_grad()
def refresh_batchnorm(model: nn.Module, batches: Iterable[Tensor], frozen: Collection[str] = ()) -> dict[str, Tensor]:
    """Set the running statistics to their average over `batches`, and return them by state-dict key.

    Unlike `torch.optim.swa_utils.update_bn`, it weights a batch by its size, and keeps dropout off as it is when the
    model predicts. The `frozen` layers keep theirs, which the layers after them were trained on. The model is left in
    evaluation mode. With no layer to refresh, no batch is read.
    """
    layers = {name: layer for name, layer in _batchnorm_layers(model.eval()).items() if name not in frozen}
    if not layers:
        return {}
    momenta = [layer.momentum for layer in layers.values()]
    try:
        for layer in layers.values():
            layer.reset_running_stats()
            layer.training = True
        images_seen = 0
        for batch in batches:
            images_seen += len(batch)
            for layer in layers.values():
                layer.momentum = len(batch) / images_seen
            model(batch)
    finally:
        for layer, momentum in zip(layers.values(), momenta, strict=True):
            layer.momentum = momentum
            layer.training = False
    return {
        key: buffer.clone()
        for name, layer in layers.items()
        for key, buffer in layer.named_buffers(prefix=name, recurse=False)
    }


def _batchnorm_layers(model: nn.Module) -> dict[str, _BatchNorm]:
    """Return the BatchNorm layers that keep running statistics, by name."""
    modules = model.named_modules()
    return {name: layer for name, layer in modules if isinstance(layer, _BatchNorm) and layer.track_running_stats}
