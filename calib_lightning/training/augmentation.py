"""Mixup (Zhang et al. 2018) and AugMix (Hendrycks et al. 2020). Both draw on torch's global generator."""

import math

import torch
from torch import Tensor
from torchvision.transforms import v2

# Without the operations on brightness, contrast, colour and sharpness, which would rehearse the -C corruptions.
_AUGMIX = v2.AugMix(all_ops=False)
# torchvision draws one chain of operations for each call, and a call costs as much as a few thousand pixels.
_FEWEST_IMAGES, _FEWEST_PIXELS = 8, 2**15


def augmix(pixels: Tensor) -> Tensor:
    """Images [N, C, H, W] in [0, 1], each blended with three augmented copies of itself."""
    sharing_a_chain = max(_FEWEST_IMAGES, _FEWEST_PIXELS // math.prod(pixels.shape[2:]))
    # Under autocast, torchvision's rotations and shears round each pixel to 0 or 1.
    with torch.autocast(pixels.device.type, enabled=False):
        return torch.cat([_AUGMIX(group) for group in pixels.split(sharing_a_chain)]).clamp_(0, 1)


def mixup(views: Tensor, labels: Tensor, alpha: float) -> tuple[Tensor, Tensor, float]:
    """Blend each image of `views` [V, N, C, H, W] with another: the blends, the others' labels, and its own share."""
    share = torch.distributions.Beta(alpha, alpha).sample().item()
    return views.roll(1, 1).lerp(views, share), labels.roll(1), share


def jensen_shannon(logits: Tensor) -> Tensor:
    """AugMix's consistency loss between the answers [V, N, K] on several views: their mean KL from their average."""
    log_probs = logits.log_softmax(-1)
    log_mean = log_probs.logsumexp(0) - math.log(len(logits))
    return (log_probs.exp() * (log_probs - log_mean)).sum(-1).mean()
