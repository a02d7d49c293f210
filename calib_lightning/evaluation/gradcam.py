"""Saliency by Grad-CAM (Selvaraju et al. 2017): where a predictor's members look, and how much they disagree."""

import math
import re
from contextlib import ExitStack

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from calib_lightning.attacks import Budget, Pgd, counting_queries
from calib_lightning.base import PerSampleRNG, Settings, UserError, derive_seed, progress
from calib_lightning.models import networks_in, shared_backbone
from calib_lightning.predictors import Predictor, Readout

_MEMBERS_KEPT = 3


def _backbones(member: nn.Module) -> list[nn.Module]:
    """Those that see the pixels."""
    networks = (each.frozen_backbone.network if each.frozen_backbone else each for each in networks_in(member))
    return [each.backbone for each in networks][: 1 if shared_backbone([member]) else None]


def find_layer(member: nn.Module, pixels: Tensor, name: str | None) -> str:
    """`name` once checked; or a ViT's last block's input norm; or the last layer that gives a feature map."""
    backbone = _backbones(member)[0]
    modules = dict(backbone.named_modules())
    if name is not None:
        if name not in modules:
            parts = ", ".join(dict(backbone.named_children()))
            raise UserError(f"explain.layer={name}: the model has no such module; it has {parts}")
        return name
    # Not the block's output: only the class token goes on from there, so the patches' gradients would all be zero.
    is_timm_vit, is_theirs = hasattr(backbone, "num_prefix_tokens"), networks_in(member)[0].kind == "transformers"
    pattern = r"blocks\.\d+\.norm1" if is_timm_vit else r".*\.\d+\.(norm1|layer_norm1|layernorm_before)"
    if (is_timm_vit or is_theirs) and (norms := [name for name in modules if re.fullmatch(pattern, name)]):
        return norms[-1]

    maps: list[str] = []

    def note(name: str, output: object) -> None:
        # Channels come first in a feature map, and a layer that runs twice (a shared ReLU) is ambiguous.
        if isinstance(output, Tensor) and output.ndim == 4 and 1 < min(output.shape[2:]) >= max(output.shape[2:]) / 4:
            maps.append(name)

    hooks = [m.register_forward_hook(lambda _, __, out, name=name: note(name, out)) for name, m in modules.items()]
    try:
        with torch.no_grad():
            member(pixels[:1])
    finally:
        for hook in hooks:
            hook.remove()
    if not (once := [name for name in maps if maps.count(name) == 1]):
        raise UserError("found no layer that gives a feature map: name one with explain.layer=")
    return once[-1]


def grad_cam(member: nn.Module, readout: Readout, layer: str, pixels: Tensor, classes: Tensor) -> Tensor:
    """The member's own map for each image's class, [N, H, W], scaled so that each map's peak is 1.

    If the member is several networks side by side, their channels count together.
    """
    backbones, seen = _backbones(member), []

    def cut(_: nn.Module, __: object, output: Tensor) -> Tensor:
        seen.append(output.detach().requires_grad_())
        return seen[-1].clone()  # The next layer may work in place.

    with ExitStack() as hooks, torch.enable_grad():
        for backbone in backbones:
            hooks.enter_context(backbone.get_submodule(layer).register_forward_hook(cut))
        frozen = shared_backbone([member])
        score = readout.logits(member(frozen(pixels) if frozen else pixels)).gather(1, classes[:, None]).sum()
    if not seen:
        raise UserError(f"explain.layer={layer} does not run in the model's forward pass")
    last = seen[len(seen) // len(backbones) - 1 :: len(seen) // len(backbones)]  # Each network's last use of the layer.
    features, gradient = (
        torch.cat([_as_map(each.detach(), backbones[0], layer) for each in tensors], dim=1)
        for tensors in (last, torch.autograd.grad(score, last))
    )
    if seen[-1].ndim == 3 and not gradient.any():
        raise UserError(
            f"explain.layer={layer} has no gradient at the patches: name an earlier one, such as a block's norm1"
        )
    heat = (gradient.mean((2, 3), keepdim=True) * features).sum(1, keepdim=True).relu()
    heat = functional.interpolate(heat, pixels.shape[2:], mode="bilinear")[:, 0]
    return heat / heat.amax((1, 2), keepdim=True).clamp(min=torch.finfo(heat.dtype).tiny)


def _as_map(tensor: Tensor, backbone: nn.Module, layer: str) -> Tensor:
    """[N, C, h, w] as it is, or from tokens [N, prefix + h·w, C]."""
    if tensor.ndim == 4:
        return tensor
    if tensor.ndim == 3:
        beyond_a_square = tensor.shape[1] - math.isqrt(tensor.shape[1]) ** 2
        is_theirs = any(hasattr(each, "base_model_prefix") for each in (backbone, *backbone.children()))
        patches = tensor[:, getattr(backbone, "num_prefix_tokens", beyond_a_square * is_theirs) :]
        if (side := math.isqrt(patches.shape[1])) ** 2 == patches.shape[1]:
            return patches.mT.unflatten(2, (side, side))
    raise UserError(
        f"explain.layer={layer} gives the shape {list(tensor.shape[1:])}, neither a feature map nor a grid of tokens"
    )


class ExplainSettings(Settings):
    predictor: str | None
    images: PositiveInt
    layer: str | None
    budget: Budget
    steps: PositiveInt


def saliency(predictor: Predictor, pixels: Tensor, labels: Tensor, settings: ExplainSettings) -> dict[str, np.ndarray]:
    """Arrays for the figure. All but `labels` start with an axis of two: clean, then under white-box PGD."""
    if predictor.members.count > len(predictor.members):
        raise UserError("task=explain maps each member's own layers, and this method's members share theirs")
    layers = [find_layer(member, pixels, settings.layer) for member, _ in predictor.leaves()]
    attack = Pgd(kind="pgd", budgets=[settings.budget], limit=None, steps=settings.steps, step_size=0.25)
    attack.check(settings.budget)
    views = [_view(predictor, layers, pixels)]
    rng = PerSampleRNG(derive_seed(0, "explain"), torch.arange(len(pixels), device=pixels.device))
    with counting_queries(predictor, "pgd", len(pixels) * settings.steps):
        found = attack.craft(predictor, pixels, labels, settings.budget, rng).candidates
    views.append(_view(predictor, layers, found[0] if found else pixels))
    arrays = {name: torch.stack([view[name] for view in views]) for name in views[0]}
    return {name: tensor.cpu().numpy() for name, tensor in (arrays | {"labels": labels}).items()}


def _view(predictor: Predictor, layers: list[str], pixels: Tensor) -> dict[str, Tensor]:
    with torch.no_grad():
        prediction = predictor.predict(pixels)
    log_confidence, predicted = prediction.log_probs.max(1)
    members = progress(list(zip(predictor.leaves(), layers, strict=True)), "Mapping", unit="member")
    maps = torch.stack(
        [grad_cam(member, readout, layer, pixels, predicted) for (member, readout), layer in members], dim=1
    )
    return {
        "pixels": pixels,
        "predicted": predicted,
        "confidence": log_confidence.exp(),
        "entropy": prediction.uncertainties["entropy"],
        "members": maps[:, :_MEMBERS_KEPT],
        "mean": maps.mean(1),
        "std": maps.std(1, correction=0),
    }
