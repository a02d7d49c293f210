"""`model.finetune=lora`: low-rank updates W = W₀ + BA of a frozen network (Hu et al. 2022), through peft."""

import inspect
import re
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from calib_lightning.base import UserError, error_in_one_line
from calib_lightning.models.network import Network

_UPDATE_SCALE = 2  # LoRA's α / r, which multiplies each update BA.


def add_lora(network: Network, rank: int, pixels: Tensor) -> Network:
    """Add LoRA updates to the network, and freeze all but them and its head. B starts at zero.

    A forward pass on the `pixels` shows which layers can take an update.
    """
    from peft import LoraConfig, inject_adapter_in_model  # It takes seconds to import.

    targets = _target_layers(network, pixels)
    if not targets:
        raise UserError(
            "model.finetune=lora needs plain linear or convolutional layers before the head: try head or all"
        )
    pattern = "|".join(re.escape(name) for name in targets)  # A list would match every name that ends in one of them.
    try:
        config = LoraConfig(r=rank, lora_alpha=_UPDATE_SCALE * rank, target_modules=pattern)
        inject_adapter_in_model(config, network.backbone)
    except (ValueError, TypeError) as error:
        raise UserError(f"peft could not add LoRA to this model: {error_in_one_line(error):.300}") from error
    for layer in network.modules():
        if isinstance(layer, nn.TransformerEncoderLayer):
            layer.register_forward_pre_hook(_disable_fast_path)
    for head in network.heads:
        network.backbone.get_submodule(head).requires_grad_()
    network.freezes_batchnorm = True
    network.recipe = network.recipe | {"lora": {"rank": rank, "heads": list(network.heads)}}
    return network.eval()


def _target_layers(network: Network, pixels: Tensor) -> list[str]:
    """Return the names of the attention's projections or, if none, of all linear and ungrouped Conv2d layers.

    Only layers that are called count. Some models read a layer's weight instead, and would never see its update.
    """
    modules = dict(network.backbone.named_modules())
    called = set()
    with ExitStack() as hooks, torch.no_grad():
        for module in modules.values():
            if isinstance(module, nn.Linear | nn.Conv2d) and _can_take_lora(module):
                hooks.enter_context(module.register_forward_pre_hook(lambda layer, _: called.add(layer)))
        network.eval()(pixels.to(network.mean.device))
    layers = [name for name, module in modules.items() if module in called and name not in network.heads]
    attention_prefixes = tuple(
        f"{name}." for name, module in modules.items() if re.search("Attention|Attn", type(module).__name__)
    )
    return [name for name in layers if name.startswith(attention_prefixes)] or layers


def _can_take_lora(layer: nn.Linear | nn.Conv2d) -> bool:
    """Return whether peft can add an update to the layer.

    It makes a convolution's update by calling the layer's own class, which in a subclass may take other arguments.
    """
    if isinstance(layer, nn.Linear):
        return True
    parameters = inspect.signature(type(layer)).parameters
    takes_any_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return layer.groups == 1 and ("padding_mode" in parameters or takes_any_keyword)


def _disable_fast_path(*_: object) -> None:
    """Do nothing. Without a hook, TransformerEncoderLayer takes a fast path that reads the weights, and skips LoRA."""
