"""`model.finetune=lora`: low-rank updates W = W₀ + BA of a frozen network (Hu et al. 2022), through peft."""

import re

from torch import nn

from calib_lightning.base.errors import UserError, one_line
from calib_lightning.models.network import Network

_UPDATE_SCALE = 2  # α / r


def add_lora(network: Network, rank: int) -> Network:
    """Changes the network so that only its head and its updates are trained. B starts at zero."""
    from peft import LoraConfig, inject_adapter_in_model  # It takes seconds to import.

    if not (targets := _targets(network)):
        raise UserError("model.finetune=lora needs a model with linear or convolutional layers before its head")
    pattern = "|".join(map(re.escape, targets))  # A list would match every name that ends in one of them.
    try:
        config = LoraConfig(r=rank, lora_alpha=_UPDATE_SCALE * rank, target_modules=pattern)
        inject_adapter_in_model(config, network.backbone)
    except ValueError as error:
        raise UserError(f"peft could not add LoRA to this model: {one_line(error):.300}") from error
    for head in network.heads:
        network.backbone.get_submodule(head).requires_grad_()
    network.freezes_batchnorm = True
    network.recipe = network.recipe | {"lora": {"rank": rank, "heads": list(network.heads)}}
    return network.eval()


def _targets(network: Network) -> list[str]:
    """The attention's projections or, where there are none, every linear and ungrouped convolutional layer."""
    modules = {name: each for name, each in network.backbone.named_modules() if name not in network.heads}
    # torch's own attention reads its projections' weights without calling them, so an update would go unused.
    whole = [name for name, each in modules.items() if isinstance(each, nn.MultiheadAttention)]
    layers = [
        name
        for name, each in modules.items()
        if isinstance(each, nn.Linear | nn.Conv2d) and getattr(each, "groups", 1) == 1
        if name.rpartition(".")[0] not in whole
    ]
    attention = tuple(f"{name}." for name, each in modules.items() if re.search("Attention|Attn", type(each).__name__))
    return [name for name in layers if name.startswith(attention)] or layers
