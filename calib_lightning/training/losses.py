"""Losses other than plain cross-entropy. Each is a mean over the batch."""

import torch
from torch import Tensor
from torch.distributions import Dirichlet, kl_divergence
from torch.nn import functional

# The cap on log α in the evidential KL term, whose parts cancel to noise beyond it even in float64.
# The cross-entropy term still acts there.
_LARGEST_LOG_ALPHA = 20.0


def focal_loss(logits: Tensor, labels: Tensor, gamma: float, weights: Tensor | None = None) -> Tensor:
    """Return the focal loss −w (1 − p)^γ log p, with the right class's probability p and weight w (Lin et al. 2017)."""
    nll = functional.cross_entropy(logits, labels, reduction="none")
    # The floor keeps the gradient finite at p = 1 for γ < 1.
    losses = (-torch.expm1(-nll)).clamp(min=1e-12) ** gamma * nll
    return (losses if weights is None else losses * weights[labels]).mean()


def class_weighted_loss(logits: Tensor, labels: Tensor, weights: Tensor, smoothing: float, gamma: float) -> Tensor:
    """Weight each image's loss by its class's weight w, and undo the shift of the class prior by logit adjustment.

    Weighted training learns probabilities in proportion to w · p. So the loss is taken of logits + log w, and the
    logits themselves come to give p.
    """
    adjusted_logits = logits + weights.log()
    if gamma:
        return focal_loss(adjusted_logits, labels, gamma, weights)
    return functional.cross_entropy(
        adjusted_logits, labels, weights, reduction="none", label_smoothing=smoothing
    ).mean()


def evidential_loss(log_alpha: Tensor, labels: Tensor, kl_weight: float) -> Tensor:
    """Return the evidential loss, from the Dirichlet's log α [N, K] (Sensoy et al. 2018).

    log S − log α_y + kl_weight · KL(Dir(α̃) ‖ Dir(1)),   where S = Σα, and α̃ is α with α_y set to 1
    """
    loss = functional.cross_entropy(log_alpha, labels)
    if not kl_weight:
        return loss
    misleading_log_alpha = log_alpha.scatter(1, labels[:, None], 0).clamp(max=_LARGEST_LOG_ALPHA)
    if misleading_log_alpha.is_mps:  # Apple's GPUs lack float64.
        misleading_log_alpha = misleading_log_alpha.cpu()
    misleading_alpha = misleading_log_alpha.double().exp()
    misleading = Dirichlet(misleading_alpha, validate_args=False)
    uniform = Dirichlet(torch.ones_like(misleading_alpha), validate_args=False)
    return loss + kl_weight * kl_divergence(misleading, uniform).mean().to(loss)


def correct_evidence_loss(log_evidence: Tensor, labels: Tensor) -> Tensor:
    """Return −u log e_y, from the log-evidence [N, K], with the vacuity u = K / S held constant (Pandey and Yu 2023).

    Where the right class has no evidence, the evidential loss has no gradient to give it any. This term's is then −u.
    """
    strength = functional.softplus(log_evidence.detach()).logsumexp(1).exp()  # S = Σ(e + 1)
    vacuity = log_evidence.shape[1] / strength
    return -(vacuity * log_evidence.gather(1, labels[:, None])[:, 0]).mean()
