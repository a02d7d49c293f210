"""Where a predictor's members look, and how much they disagree, on clean and on attacked images."""

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor

from calib_lightning.attacks.attack import Budget
from calib_lightning.attacks.gradient import Pgd
from calib_lightning.attacks.progress import counting_queries
from calib_lightning.base.errors import UserError
from calib_lightning.base.hashing import derive_seed
from calib_lightning.base.rng import PerSampleRNG
from calib_lightning.base.settings import Settings
from calib_lightning.explain.gradcam import find_layer, grad_cam
from calib_lightning.predictors.predictor import Predictor
from calib_lightning.runtime.console import progress

_MEMBERS_KEPT = 3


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
