"""Saliency by Grad-CAM (Selvaraju et al. 2017): where a predictor's members look, and how much they disagree."""

import math
import re
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from calib_lightning.attacks import Budget, Pgd, counting_queries
from calib_lightning.base import PerSampleRNG, Settings, UserError, derive_seed, progress
from calib_lightning.models import networks_in, shared_backbone
from calib_lightning.predictors import Predictor, Readout

_MEMBERS_KEPT = 3  # How many members' own maps are stored. The mean and the standard deviation are over all.


class ExplainSettings(Settings):
    """The settings under `explain.*`: what to map, and the PGD attack whose maps are set beside the clean ones."""

    predictor: str | None
    images: PositiveInt
    layer: str | None
    budget: Budget
    steps: PositiveInt


def compute_saliency(
    predictor: Predictor, pixels: Tensor, labels: Tensor, settings: ExplainSettings
) -> dict[str, np.ndarray]:
    """Return the arrays of the saliency figure. All but `labels` start with an axis of two: clean, then under PGD.

    Where a label is −1, the attack is on the predictor's own answer.
    """
    if predictor.members.count > len(predictor.members):
        raise UserError("task=explain maps each member's own layers, and this method's members share theirs")
    layers = [find_gradcam_layer(member, pixels, settings.layer) for member, _ in predictor.leaves()]
    attack = Pgd(kind="pgd", budgets=[settings.budget], limit=None, steps=settings.steps, step_size=0.25)
    attack.check(settings.budget)
    clean = _predict_with_maps(predictor, layers, pixels)
    rng = PerSampleRNG(derive_seed(0, "explain"), torch.arange(len(pixels), device=pixels.device))
    attacked_classes = torch.where(labels >= 0, labels, clean["predicted"])
    with counting_queries(predictor, "pgd", len(pixels) * settings.steps):
        candidates = attack.craft(predictor, pixels, attacked_classes, settings.budget, rng).candidates
    attacked = _predict_with_maps(predictor, layers, candidates[0] if candidates else pixels)
    arrays = {name: torch.stack([clean[name], attacked[name]]) for name in clean}
    return {name: tensor.cpu().numpy() for name, tensor in (arrays | {"labels": labels}).items()}


def order_by_worst_mistake(log_probs: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return an order [N] of images: wrong answers from the most confident down, and then the rest from the least up.

    An image with the label −1 is among the rest.
    """
    is_wrong = (labels >= 0) & (log_probs.argmax(axis=1) != labels)
    doubt = np.logaddexp.reduce(
        np.sort(log_probs, axis=1)[:, :-1], axis=1
    )  # log(1 − confidence), which never ties at 0.
    return np.lexsort((np.where(is_wrong, doubt, -doubt), ~is_wrong))


def find_gradcam_layer(member: nn.Module, pixels: Tensor, name: str | None) -> str:
    """Return the name of the backbone's layer to map, which is `name` if that is given and exists.

    Otherwise it is the input norm of a ViT's last block, or the last layer that gives a feature map.
    """
    backbone = _backbones(member)[0]
    modules = dict(backbone.named_modules())
    if name is not None:
        if name not in modules:
            parts = ", ".join(dict(backbone.named_children()))
            raise UserError(f"explain.layer={name}: the model has no such module; it has {parts}")
        return name
    # Not the block's output: only the class token goes on from there, so the patches' gradients would all be zero.
    is_timm_vit = hasattr(backbone, "num_prefix_tokens")
    is_from_transformers = networks_in(member)[0].kind == "transformers"
    pattern = r"blocks\.\d+\.norm1" if is_timm_vit else r".*\.\d+\.(norm1|layer_norm1|layernorm_before)"
    if (is_timm_vit or is_from_transformers) and (norms := [path for path in modules if re.fullmatch(pattern, path)]):
        return norms[-1]
    return _last_feature_layer(member, modules, pixels)


def grad_cam(member: nn.Module, readout: Readout, layer: str, pixels: Tensor, classes: Tensor) -> Tensor:
    """Return the member's Grad-CAM map for each image's class, [N, H, W], scaled so that each map's peak is 1.

    With the layer's channels Aₖ and the class's logit y, the map is ReLU(Σₖ αₖ Aₖ), where αₖ is the mean of ∂y/∂Aₖ over
    positions. If the member is several networks side by side, their channels count together.
    """
    backbones = _backbones(member)
    activations: list[Tensor] = []

    def capture(_module: nn.Module, _inputs: object, output: Tensor) -> Tensor:
        """Keep the layer's output, and start the graph there."""
        activations.append(output.detach().requires_grad_())
        return activations[-1].clone()  # The next layer may work in place.

    with ExitStack() as hooks, torch.enable_grad():
        for backbone in backbones:
            hooks.enter_context(backbone.get_submodule(layer).register_forward_hook(capture))
        frozen = shared_backbone([member])
        logits = readout.logits(member(frozen(pixels) if frozen else pixels))
        score = logits.gather(1, classes[:, None]).sum()
    if not activations:
        raise UserError(f"explain.layer={layer} does not run in the model's forward pass")

    def join_channels(tensors: Sequence[Tensor]) -> Tensor:
        return torch.cat([_as_feature_map(tensor.detach(), backbones[0], layer) for tensor in tensors], dim=1)

    uses_per_network = len(activations) // len(backbones)
    last_uses = activations[uses_per_network - 1 :: uses_per_network]
    gradients = torch.autograd.grad(score, last_uses)
    features = join_channels(last_uses)
    gradient = join_channels(gradients)
    if activations[-1].ndim == 3 and not gradient.any():
        raise UserError(
            f"explain.layer={layer} has no gradient at the patches: name an earlier one, such as a block's norm1"
        )
    channel_weights = gradient.mean((2, 3), keepdim=True)
    heat = (channel_weights * features).sum(1, keepdim=True).relu()
    heat = functional.interpolate(heat, pixels.shape[2:], mode="bilinear")[:, 0]
    return heat / heat.amax((1, 2), keepdim=True).clamp(min=torch.finfo(heat.dtype).tiny)


def _predict_with_maps(predictor: Predictor, layers: list[str], pixels: Tensor) -> dict[str, Tensor]:
    """Return the predictor's answers, and its members' maps for the predicted classes. `layers` has one a member."""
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


def _backbones(member: nn.Module) -> list[nn.Module]:
    """Return the member's modules that see the pixels: one for each network, or one if they share a frozen backbone."""
    backbones = [
        network.frozen_backbone.network.backbone if network.frozen_backbone else network.backbone
        for network in networks_in(member)
    ]
    return backbones[:1] if shared_backbone([member]) else backbones


def _last_feature_layer(member: nn.Module, modules: dict[str, nn.Module], pixels: Tensor) -> str:
    """Run the member on one image, and return the name of the last of `modules` that gives a feature map."""
    layers: list[str] = []

    def note(name: str, _module: nn.Module, _inputs: object, output: object) -> None:
        if isinstance(output, Tensor) and output.ndim == 4:
            # Channels come first in a feature map, so its last two sides are much alike.
            shorter, longer = sorted(output.shape[2:])
            if shorter > 1 and shorter >= longer / 4:
                layers.append(name)

    hooks = [module.register_forward_hook(partial(note, name)) for name, module in modules.items()]
    try:
        with torch.no_grad():
            member(pixels[:1])
    finally:
        for hook in hooks:
            hook.remove()
    # A layer that runs twice, such as a shared ReLU, is ambiguous.
    run_once = [name for name in layers if layers.count(name) == 1]
    if not run_once:
        raise UserError("found no layer that gives a feature map: name one with explain.layer=")
    return run_once[-1]


def _as_feature_map(tensor: Tensor, backbone: nn.Module, layer: str) -> Tensor:
    """Return a layer's output as [N, C, h, w]: as it is, or rearranged from tokens [N, prefix + h·w, C]."""
    if tensor.ndim == 4:
        return tensor
    if tensor.ndim == 3:
        # timm says how many tokens precede the patches. For transformers, they are those beyond a square number.
        is_from_transformers = any(hasattr(module, "base_model_prefix") for module in (backbone, *backbone.children()))
        beyond_a_square = tensor.shape[1] - math.isqrt(tensor.shape[1]) ** 2
        prefix_tokens = getattr(backbone, "num_prefix_tokens", beyond_a_square if is_from_transformers else 0)
        patches = tensor[:, prefix_tokens:]
        side = math.isqrt(patches.shape[1])
        if side**2 == patches.shape[1]:
            return patches.mT.unflatten(2, (side, side))
    raise UserError(
        f"explain.layer={layer} gives the shape {list(tensor.shape[1:])}, neither a feature map nor a grid of tokens"
    )
