"""Folding a frozen BatchNorm into the convolution before it, which saves a pass over every feature map."""

from collections import Counter

import torch
from torch import Tensor, fx, nn
from torch.nn.utils import fuse_conv_bn_weights

from calib_lightning.models.network import Network

Folds = dict[str, str]
"""BatchNorm layers by the convolution whose output they alone read. Names start from the backbone."""


def find_folds(network: Network) -> Folds:
    """Empty for a model whose forward pass cannot be traced."""
    modules = dict(network.backbone.named_modules())
    plain = {name: type(module) for name, module in modules.items() if _is_plain(module)}
    if nn.BatchNorm2d not in plain.values():
        return {}
    try:
        nodes = fx.Tracer().trace(network.backbone).nodes
    except Exception:  # A stranger's code can meet a proxy for a tensor with any error.
        return {}
    uses = Counter(str(n.target).rpartition(".")[0] if n.op == "get_attr" else n.target for n in nodes)

    def is_only_use_of(node: fx.Node, kind: type) -> bool:
        return node.op == "call_module" and plain.get(str(node.target)) is kind and uses[node.target] == 1

    pairs = ((node, *node.users) for node in nodes if len(node.users) == 1 and is_only_use_of(node, nn.Conv2d))
    return {str(first.target): str(then.target) for first, then in pairs if is_only_use_of(then, nn.BatchNorm2d)}


def _is_plain(module: nn.Module) -> bool:
    has_hooks = module._forward_hooks or module._forward_pre_hooks
    return not has_hooks and getattr(module, "track_running_stats", True)


class FoldedBatchNorm(nn.Identity):
    """Stands where a BatchNorm layer was. What reaches it is centred on that layer's `bias`, and scaled by `weight`."""

    weight: Tensor
    bias: Tensor

    def __init__(self, norm: nn.BatchNorm2d) -> None:
        super().__init__()
        ones = torch.ones_like(norm.get_buffer("running_var"))
        self.register_buffer("weight", norm.weight.detach().clone() if norm.affine else ones, persistent=False)
        self.register_buffer("bias", norm.bias.detach().clone() if norm.affine else 0 * ones, persistent=False)


def fold(network: Network, folds: Folds) -> Network:
    """Changes the layers of `network`, but none of their tensors, which it may share."""
    layers = dict(network.backbone.named_modules())
    folded: dict[nn.Module, nn.Module] = {}
    for first, then in folds.items():
        convolution, norm = layers[first], layers[then]
        assert isinstance(convolution, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d)
        assert norm.running_mean is not None and norm.running_var is not None
        convolution.weight, convolution.bias = fuse_conv_bn_weights(
            convolution.weight, convolution.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        )
        folded[norm] = FoldedBatchNorm(norm)
    for name, module in list(network.named_modules(remove_duplicate=False)):
        if module in folded:
            network.set_submodule(name, folded[module])
    return network
