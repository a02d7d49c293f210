"""Uncertainty scores of the members' logits [M, N, K]. Each is higher when the predictor is less sure."""

import torch
from torch import Tensor

from calib_lightning.contracts import Score


def entropy(probs: Tensor) -> Tensor:
    return torch.special.entr(probs).sum(-1)


def mutual_information(logits: Tensor) -> Tensor:
    """The entropy of the mean probability, less the members' mean entropy."""
    members = logits.softmax(-1)
    return (entropy(members.mean(0)) - entropy(members).mean(0)).clamp(min=0)


def energy(logits: Tensor) -> Tensor:
    """−log Σ exp(logit), as the mean over members (Liu et al. 2020)."""
    return -logits.logsumexp(-1).mean(0)


def max_logit(logits: Tensor) -> Tensor:
    """Minus the largest of the members' mean logits (Hendrycks et al. 2022)."""
    return -logits.mean(0).amax(-1)


def max_logit_pnorm(logits: Tensor, p: int) -> Tensor:
    """−max(z − z̄) / ‖z − z̄‖ₚ of the members' mean logits z (Cattelan and Silva 2024)."""
    centred = logits.mean(0) - logits.mean((0, 2))[:, None]
    return -centred.amax(-1) / torch.linalg.vector_norm(centred, p, -1).clamp(min=1e-12)


LOGIT_SCORES: dict[str, Score] = {"energy": energy, "max_logit": max_logit}  # Recorded if they are asked for.
ALWAYS_RECORDED = ("one_minus_confidence", "entropy", "mutual_information", "spread", "vacuity")  # Where they exist.
