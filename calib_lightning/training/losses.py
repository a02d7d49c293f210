"""Losses other than plain cross-entropy. Each is a mean over the batch."""

import torch
from torch import Tensor
from torch.distributions import Dirichlet, kl_divergence
from torch.nn import functional

_LARGEST_LOG_ALPHA = 20.0  # Beyond it the KL's terms cancel to noise even in float64. The other loss still acts there.


def focal_loss(logits: Tensor, labels: Tensor, gamma: float, weights: Tensor | None = None) -> Tensor:
    """−(1 − p)^γ log p of the right class (Lin et al. 2017)."""
    nll = functional.cross_entropy(logits, labels, reduction="none")
    # The floor keeps the gradient finite at p = 1 for γ < 1.
    losses = (-torch.expm1(-nll)).clamp(min=1e-12) ** gamma * nll
    return (losses if weights is None else losses * weights[labels]).mean()


def class_weighted_loss(logits: Tensor, labels: Tensor, weights: Tensor, smoothing: float, gamma: float) -> Tensor:
    """Each image's loss times its class's weight w, with the shift that this causes undone.

    Weighted training learns probabilities in proportion to w · p. So the loss is taken of logits + log w, and the
    logits themselves come to give p.
    """
    shifted = logits + weights.log()
    if gamma:
        return focal_loss(shifted, labels, gamma, weights)
    return functional.cross_entropy(shifted, labels, weights, reduction="none", label_smoothing=smoothing).mean()


def evidential_loss(log_alpha: Tensor, labels: Tensor, kl_weight: float) -> Tensor:
    """log S − log α_y, from log α [N, K]. `kl_weight` adds KL(Dir(α̃) ‖ Dir(1)), where α̃ is α with α_y set to 1."""
    loss = functional.cross_entropy(log_alpha, labels)
    if not kl_weight:
        return loss
    misleading = log_alpha.scatter(1, labels[:, None], 0).clamp(max=_LARGEST_LOG_ALPHA)
    misleading = (misleading.cpu() if misleading.is_mps else misleading).double().exp()  # Apple's GPUs lack float64.
    found, flat = (Dirichlet(alpha, validate_args=False) for alpha in (misleading, torch.ones_like(misleading)))
    return loss + kl_weight * kl_divergence(found, flat).mean().to(loss)


def correct_evidence_loss(log_evidence: Tensor, labels: Tensor) -> Tensor:
    """−u log e_y, from log e [N, K], with the vacuity u held constant (Pandey and Yu 2023).

    Where the right class has no evidence, the evidential loss has no gradient to give it any. This term's is then −u.
    """
    strength = functional.softplus(log_evidence.detach()).logsumexp(1).exp()
    return -(log_evidence.shape[1] / strength * log_evidence.gather(1, labels[:, None])[:, 0]).mean()
