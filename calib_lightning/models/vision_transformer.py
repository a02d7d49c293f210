"""ViT-B/16 in timm, with weights stored the way the transformers library names them."""

import re
from pathlib import Path

import timm
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from timm.layers import resample_abs_pos_embed
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from calib_lightning.base import UserError, error_in_one_line

_LAYER_NORM_EPS = 1e-12  # The value that these weights were exported with; timm's own is 1e-6.
# Patterns in transformers' names of tensors, and what timm has in their place. They apply in this order.
_TIMM_NAMES = {
    r"^vit\.embeddings\.cls_token": "cls_token",
    r"^vit\.embeddings\.position_embeddings": "pos_embed",
    r"^vit\.embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^vit\.encoder\.layer": "blocks",
    r"^vit\.layernorm": "norm",
    r"^classifier": "head",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"attention\.attention": "attn",
    r"attention\.output\.dense": "attn.proj",
    r"intermediate\.dense": "mlp.fc1",
    r"output\.dense": "mlp.fc2",
}


def vit(num_classes: int, image_size: int, weights: str | None) -> nn.Module:
    """Build ViT-B/16.

    `weights` is a Hugging Face repository, or a folder that holds its `model.safetensors`. None starts at random.
    """
    model = timm.create_model("vit_base_patch16_224", num_classes=num_classes, img_size=image_size)
    assert isinstance(model, VisionTransformer)
    if weights is None:
        _set_layer_norm_eps(model)  # The same architecture, so that a bundle's weights can be put into it.
    else:
        load_transformers_weights(model, load_file(_weights_file(weights)))
    return model


def _weights_file(weights: str) -> Path:
    """Return the path of `model.safetensors` in the folder `weights`, or else download it from that repository."""
    local = Path(weights).expanduser() / "model.safetensors"
    if local.is_file():
        return local
    try:
        return Path(hf_hub_download(weights, local.name))
    except Exception as error:  # The client's network errors share no base class.
        raise UserError(
            f"could not get the weights '{weights}' ({error_in_one_line(error)}). "
            f"Put that repository's {local.name} in a folder and pass model.weights=FOLDER"
        ) from error


def load_transformers_weights(model: VisionTransformer, source: dict[str, Tensor]) -> None:
    """Load a state dict of transformers' ViT strictly into timm's.

    Positions are resampled to the model's grid, and a head for another number of classes starts from zero.
    """
    state = {}
    for name, tensor in source.items():
        for pattern, replacement in _TIMM_NAMES.items():
            name = re.sub(pattern, replacement, name)
        if not name.startswith("vit.pooler."):
            state[name] = tensor
    for query_name in [name for name in state if ".query." in name]:  # timm joins the three projections.
        parts = [state.pop(query_name.replace("query", part)) for part in ("query", "key", "value")]
        state[query_name.replace("query", "qkv")] = torch.cat(parts)
    if len(state.get("head.bias", ())) != model.num_classes:
        state |= {f"head.{name}": torch.zeros_like(value) for name, value in model.head.named_parameters()}
    try:
        state["pos_embed"] = resample_abs_pos_embed(state["pos_embed"], list(model.patch_embed.grid_size))
        model.load_state_dict(state)
    except (KeyError, RuntimeError) as error:
        raise UserError(
            f"model.weights does not hold a ViT-B/16 from transformers: {error_in_one_line(error):.200}"
        ) from error
    _set_layer_norm_eps(model)


def _set_layer_norm_eps(model: nn.Module) -> None:
    """Give every LayerNorm the ε that transformers' weights were exported with."""
    for module in model.modules():
        if isinstance(module, nn.LayerNorm):
            module.eps = _LAYER_NORM_EPS
