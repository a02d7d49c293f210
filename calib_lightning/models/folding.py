"""Folding a frozen BatchNorm into the convolution before it, which saves a pass over every feature map."""

from collections import Counter

import torch
from torch import Tensor, fx, nn
from torch.nn.utils import fuse_conv_bn_weights

from calib_lightning.models.network import Network

Folds = dict[str, str]
"""BatchNorm layers by the convolution whose output they alone read. Names start from the backbone."""


class FoldedBatchNorm(nn.Identity):
    """The identity, in place of a BatchNorm layer that was folded away.

    It keeps that layer's `bias` and `weight`: what reaches it is centred on the first, and scaled by the second.
    """

    weight: Tensor
    bias: Tensor

    def __init__(self, norm: nn.BatchNorm2d) -> None:
        super().__init__()
        ones = torch.ones_like(norm.get_buffer("running_var"))
        weight = norm.weight.detach().clone() if norm.affine else ones
        bias = norm.bias.detach().clone() if norm.affine else torch.zeros_like(ones)
        self.register_buffer("weight", weight, persistent=False)
        self.register_buffer("bias", bias, persistent=False)


def find_batchnorm_folds(network: Network) -> Folds:
    """Return the BatchNorm layers that can be folded, by their convolutions. A model that defies tracing has none."""
    plain_types = {name: type(module) for name, module in network.backbone.named_modules() if _is_plain(module)}
    if nn.BatchNorm2d not in plain_types.values():
        return {}
    try:
        nodes = fx.Tracer().trace(network.backbone).nodes
    except Exception:  # A third party's code can raise any error when it meets a proxy for a tensor.
        return {}
    # Reading one of a module's tensors counts as a use of that module.
    uses = Counter(str(node.target).rpartition(".")[0] if node.op == "get_attr" else node.target for node in nodes)

    def is_only_use_of(node: fx.Node, kind: type) -> bool:
        return node.op == "call_module" and plain_types.get(str(node.target)) is kind and uses[node.target] == 1

    folds = {}
    for node in nodes:
        if len(node.users) == 1 and is_only_use_of(node, nn.Conv2d):
            (reader,) = node.users
            if is_only_use_of(reader, nn.BatchNorm2d):
                folds[str(node.target)] = str(reader.target)
    return folds


def fold_batchnorm(network: Network, folds: Folds) -> Network:
    """Fold each BatchNorm layer of `folds` into its convolution, and return `network`.

        W′ = W γ / √(σ² + ε)        b′ = (b − μ) γ / √(σ² + ε) + β

    This changes the layers of `network`, but none of their tensors, which it may share.
    """
    layers = dict(network.backbone.named_modules())
    replacements: dict[nn.Module, nn.Module] = {}
    for convolution_name, norm_name in folds.items():
        convolution = layers[convolution_name]
        norm = layers[norm_name]
        assert isinstance(convolution, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d)
        assert norm.running_mean is not None and norm.running_var is not None
        convolution.weight, convolution.bias = fuse_conv_bn_weights(
            convolution.weight, convolution.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        )
        replacements[norm] = FoldedBatchNorm(norm)
    for name, module in list(network.named_modules(remove_duplicate=False)):
        if module in replacements:
            network.set_submodule(name, replacements[module])
    return network


def _is_plain(module: nn.Module) -> bool:
    """Return whether the module has no forward hook and, if it is a BatchNorm layer, keeps running statistics."""
    has_hooks = module._forward_hooks or module._forward_pre_hooks
    return not has_hooks and getattr(module, "track_running_stats", True)
