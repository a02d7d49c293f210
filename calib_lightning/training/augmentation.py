"""Mixup (Zhang et al. 2018), AugMix (Hendrycks et al. 2020) and PRIME (Modas et al. 2022)."""

import math

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.transforms import v2

# Without the operations on brightness, contrast, colour and sharpness, which would rehearse the -C corruptions.
_AUGMIX = v2.AugMix(all_ops=False)
# torchvision draws one chain of operations for each call, and a call costs as much as a few thousand pixels.
_FEWEST_IMAGES, _FEWEST_PIXELS = 8, 2**15

_CHAINS, _LONGEST_CHAIN = 3, 3
_FILTER_SIZE, _FILTER_DEVIATION = 3, 4.0
_CURVE_VARIANCE, _LEVELS = 0.01, 256
_HIGHEST_FREQUENCY = 100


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


def prime(pixels: Tensor, share: float) -> Tensor:
    """Augments each of the images [N, C, H, W] in [0, 1] with the chance `share`."""
    augmented = pixels.clone()
    if len(rows := torch.where(torch.rand(len(pixels)) < share)[0]):
        augmented[rows] = _blended(pixels[rows])
    return augmented


def _blended(pixels: Tensor) -> Tensor:
    """Each image, blended with three copies of itself that had one to three changes."""
    changes, count = (filtered, warped, recoloured), len(pixels)
    chains, lengths = pixels.repeat(_CHAINS, 1, 1, 1), torch.randint(1, _LONGEST_CHAIN + 1, (_CHAINS * count,))
    with torch.autocast(pixels.device.type, enabled=False):
        for step in range(_LONGEST_CHAIN):
            kinds = torch.randint(len(changes), lengths.shape)
            for kind, change in enumerate(changes):
                if len(rows := torch.where((kinds == kind) & (step < lengths))[0]):
                    chains[rows] = change(chains[rows])
        weights = torch.distributions.Dirichlet(torch.ones(_CHAINS)).sample((count,)).to(pixels)
        mixed = torch.einsum("nm,mnchw->nchw", weights, chains.unflatten(0, (_CHAINS, count)))
    return pixels.lerp(mixed, torch.rand(count, 1, 1, 1).to(pixels)).clamp_(0, 1)


def filtered(pixels: Tensor) -> Tensor:
    """Adds to each image its convolution with a small kernel of Gaussian noise."""
    count = len(pixels)
    kernels = torch.randn(count, 1, _FILTER_SIZE, _FILTER_SIZE) * _FILTER_DEVIATION * torch.rand(count, 1, 1, 1)
    added = functional.conv2d(pixels.transpose(0, 1), kernels.to(pixels), padding="same", groups=count)
    return (pixels + added.transpose(0, 1)).clamp_(0, 1)


def warped(pixels: Tensor) -> Tensor:
    """Moves each image's pixels along a random smooth field, which is zero at the edges."""
    count, _, height, width = pixels.shape
    side = max(2, min(height, width))
    cutoffs = torch.randint(2, min(side, _HIGHEST_FREQUENCY) + 1, (count,))
    field = displacements(cutoffs, height, width).to(pixels)
    rows, columns = torch.linspace(-1, 1, height), torch.linspace(-1, 1, width)
    grid = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1).to(pixels)
    return functional.grid_sample(pixels, grid + 2 * field, padding_mode="border", align_corners=True)


def displacements(cutoffs: Tensor, height: int, width: int) -> Tensor:
    """Fields [N, H, W, 2] in shares of a side, with frequencies up to each cutoff (Petrini et al. 2021).

    The weakest moves the centre by about half a pixel, and the strongest is about to fold the image over itself.
    """
    highest, cutoffs = int(cutoffs.max()), cutoffs.view(-1, 1, 1, 1)
    weakest = 1 / (math.pi * min(height, width) ** 2 * cutoffs.log())
    strongest = (4 / (math.pi**3 * cutoffs**2 * cutoffs.log())).maximum(weakest)
    variances = weakest.lerp(strongest, torch.rand_like(weakest))
    frequencies = torch.arange(1.0, highest + 1)
    radii = frequencies.hypot(frequencies[:, None])
    amplitudes = torch.randn(len(cutoffs), 2, highest, highest) * variances.sqrt() * (radii < cutoffs + 0.5) / radii
    return (_sines(highest, height).T @ amplitudes @ _sines(highest, width)).movedim(1, -1)


def recoloured(pixels: Tensor) -> Tensor:
    """Sends each channel of each image through a random curve, which keeps black and white."""
    count, channels = pixels.shape[:2]
    is_used = torch.arange(_HIGHEST_FREQUENCY) <= torch.randint(_HIGHEST_FREQUENCY, (count, 1, 1))
    deviations = (_CURVE_VARIANCE * torch.rand(count, 1, 1)).sqrt()
    amplitudes = torch.randn(count, channels, _HIGHEST_FREQUENCY) * deviations * is_used
    curves = (amplitudes @ _sines(_HIGHEST_FREQUENCY, _LEVELS)).to(pixels)
    levels = (pixels.flatten(2) * (_LEVELS - 1)).round().long().clamp_(0, _LEVELS - 1)
    return (pixels + curves.gather(2, levels).view(pixels.shape)).clamp_(0, 1)


def _sines(highest: int, points: int) -> Tensor:
    """sin(πkx) for k from 1 to `highest`, at `points` values of x from 0 to 1: [highest, points]."""
    return torch.sin(math.pi * torch.arange(1, highest + 1)[:, None] * torch.linspace(0, 1, points))
