"""`model.finetune=lora`: low-rank updates W = W₀ + BA of a frozen network (Hu et al. 2022), through peft."""

import inspect
import re
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from calib_lightning.base import UserError, one_line
from calib_lightning.models.network import Network

_UPDATE_SCALE = 2  # α / r


def add_lora(network: Network, rank: int, pixels: Tensor) -> Network:
    """Changes the network so that only its head and its updates are trained. B starts at zero.

    It is tried on the `pixels`.
    """
    from peft import LoraConfig, inject_adapter_in_model  # It takes seconds to import.

    if not (targets := _targets(network, pixels)):
        raise UserError(
            "model.finetune=lora needs plain linear or convolutional layers before the head: try head or all"
        )
    pattern = "|".join(map(re.escape, targets))  # A list would match every name that ends in one of them.
    try:
        config = LoraConfig(r=rank, lora_alpha=_UPDATE_SCALE * rank, target_modules=pattern)
        inject_adapter_in_model(config, network.backbone)
    except (ValueError, TypeError) as error:
        raise UserError(f"peft could not add LoRA to this model: {one_line(error):.300}") from error
    for layer in (each for each in network.modules() if isinstance(each, nn.TransformerEncoderLayer)):
        layer.register_forward_pre_hook(_no_shortcut)
    for head in network.heads:
        network.backbone.get_submodule(head).requires_grad_()
    network.freezes_batchnorm = True
    network.recipe = network.recipe | {"lora": {"rank": rank, "heads": list(network.heads)}}
    return network.eval()


def _targets(network: Network, pixels: Tensor) -> list[str]:
    """The attention's projections or, where there are none, every linear and ungrouped convolutional layer.

    Only layers that are called count. Some models read a layer's weight instead, and would never see its update.
    """
    modules, called = dict(network.backbone.named_modules()), set()
    with ExitStack() as hooks, torch.no_grad():
        for each in modules.values():
            if isinstance(each, nn.Linear | nn.Conv2d) and _can_take_lora(each):
                hooks.enter_context(each.register_forward_pre_hook(lambda layer, _: called.add(layer)))
        network.eval()(pixels.to(network.mean.device))
    layers = [name for name, each in modules.items() if each in called and name not in network.heads]
    attention = tuple(f"{name}." for name, each in modules.items() if re.search("Attention|Attn", type(each).__name__))
    return [name for name in layers if name.startswith(attention)] or layers


def _can_take_lora(layer: nn.Linear | nn.Conv2d) -> bool:
    """peft makes a convolution's update by calling its own class, which in a subclass may take other arguments."""
    if isinstance(layer, nn.Linear):
        return True
    parameters = inspect.signature(type(layer)).parameters
    takes_them = "padding_mode" in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return layer.groups == 1 and takes_them


def _no_shortcut(*_: object) -> None:
    """Unless it has a hook, torch's TransformerEncoderLayer evaluates by a shortcut that reads the weights."""
