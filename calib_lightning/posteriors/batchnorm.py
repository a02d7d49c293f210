"""BatchNorm statistics for weights that were averaged or drawn, and so never saw a batch."""

from collections.abc import Collection, Iterable

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm


def _layers(model: nn.Module) -> dict[str, _BatchNorm]:
    return {name: m for name, m in model.named_modules() if isinstance(m, _BatchNorm) and m.track_running_stats}


def has_batchnorm(model: nn.Module) -> bool:
    return bool(_layers(model))


def unmoved_layers(trained: nn.Module, initial: nn.Module) -> list[str]:
    """The names of the BatchNorm layers whose statistics training left as they were."""
    before = _layers(initial)
    return [
        name
        for name, layer in _layers(trained).items()
        if name in before
        and torch.equal(layer.get_buffer("running_var").cpu(), before[name].get_buffer("running_var").cpu())
    ]


def resting_layers(model: nn.Module) -> list[str]:
    """The names of the BatchNorm layers whose statistics a step would not move, in the model's present mode."""
    return [name for name, layer in _layers(model).items() if not layer.training or layer.momentum == 0]


@torch.no_grad()
def refresh_batchnorm(model: nn.Module, batches: Iterable[Tensor], frozen: Collection[str] = ()) -> dict[str, Tensor]:
    """Set the running statistics to their average over `batches`, and return them by state-dict key.

    Unlike `torch.optim.swa_utils.update_bn`, it weights a batch by its size, and keeps dropout off as it is when the
    model predicts. The `frozen` layers keep theirs, which the layers after them were trained on. The model is left in
    evaluation mode. With no layer to refresh, no batch is read.
    """
    layers = {name: layer for name, layer in _layers(model.eval()).items() if name not in frozen}
    if not layers:
        return {}
    momenta = [layer.momentum for layer in layers.values()]
    try:
        for layer in layers.values():
            layer.reset_running_stats()
            layer.training = True
        seen = 0
        for batch in batches:
            seen += len(batch)
            for layer in layers.values():
                layer.momentum = len(batch) / seen
            model(batch)
    finally:
        for layer, momentum in zip(layers.values(), momenta, strict=True):
            layer.momentum, layer.training = momentum, False
    return {key: buffer.clone() for name, layer in layers.items() for key, buffer in layer.named_buffers(name, False)}
