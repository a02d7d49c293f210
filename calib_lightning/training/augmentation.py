"""Mixup (Zhang et al. 2018), AugMix (Hendrycks et al. 2020) and PRIME (Modas et al. 2022)."""

import math

import torch
from torch import Tensor
from torch.nn import functional

# torchvision draws one chain of operations for each call, and a call costs as much as a few thousand pixels.
# So the images that share a call are at least this many, and have about this many pixels or more.
_AUGMIX_GROUP_IMAGES = 8
_AUGMIX_GROUP_PIXELS = 2**15

_PRIME_CHAINS = 3  # The augmented copies that are blended into each image.
_LONGEST_CHAIN = 3  # The most changes that one copy gets.
_FILTER_SIZE = 3  # The side of a random kernel, in pixels.
_FILTER_DEVIATION = 4.0  # The largest standard deviation of a kernel's weights.
_CURVE_VARIANCE = 0.01  # The largest variance of the amplitudes of a colour curve.
_CURVE_LEVELS = 256  # The intensities at which a colour curve is tabulated.
_HIGHEST_FREQUENCY = 100  # Of the sines in a warp or a colour curve.


def augmix(pixels: Tensor) -> Tensor:
    """Blend each of the images [N, C, H, W] in [0, 1] with three augmented copies of itself."""
    from torchvision.transforms import v2  # It takes seconds to import.

    # Without the operations on brightness, contrast, colour and sharpness, which would rehearse the -C corruptions.
    augment = v2.AugMix(all_ops=False)
    group_size = max(_AUGMIX_GROUP_IMAGES, _AUGMIX_GROUP_PIXELS // math.prod(pixels.shape[2:]))
    # Under autocast, torchvision's rotations and shears round each pixel to 0 or 1.
    with torch.autocast(pixels.device.type, enabled=False):
        return torch.cat([augment(group) for group in pixels.split(group_size)]).clamp_(0, 1)


def mixup(views: Tensor, labels: Tensor, alpha: float) -> tuple[Tensor, Tensor, float]:
    """Blend each image of `views` [V, N, C, H, W] with the one before it in the batch.

        x̃ = λ x + (1 − λ) x′,   λ ~ Beta(α, α), drawn once for the batch

    Returns:
        The blends x̃, the labels of the partners x′, and the share λ.
    """
    share = torch.distributions.Beta(alpha, alpha).sample().item()
    return views.roll(1, 1).lerp(views, share), labels.roll(1), share


def jensen_shannon_loss(logits: Tensor) -> Tensor:
    """Return AugMix's consistency loss, from the logits [V, N, K] of V views of each image.

    JS = (1 / V) Σᵥ KL(pᵥ ‖ p̄),   where p̄ = (1 / V) Σᵥ pᵥ
    """
    log_probs = logits.log_softmax(-1)
    log_mean = log_probs.logsumexp(0) - math.log(len(logits))
    return (log_probs.exp() * (log_probs - log_mean)).sum(-1).mean()


def prime(pixels: Tensor, share: float) -> Tensor:
    """Apply PRIME to each of the images [N, C, H, W] in [0, 1] with the probability `share`."""
    augmented = pixels.clone()
    rows = torch.where(torch.rand(len(pixels)) < share)[0]
    if len(rows):
        augmented[rows] = _blend_with_augmented_copies(pixels[rows])
    return augmented


def apply_random_filter(pixels: Tensor) -> Tensor:
    """Add to each image its convolution with a small kernel of Gaussian noise."""
    count = len(pixels)
    kernels = torch.randn(count, 1, _FILTER_SIZE, _FILTER_SIZE) * _FILTER_DEVIATION * torch.rand(count, 1, 1, 1)
    convolved = functional.conv2d(pixels.transpose(0, 1), kernels.to(pixels), padding="same", groups=count)
    return (pixels + convolved.transpose(0, 1)).clamp_(0, 1)


def apply_random_warp(pixels: Tensor) -> Tensor:
    """Move each image's pixels along a random smooth field, which is zero at the edges."""
    count, _, height, width = pixels.shape
    side = max(2, min(height, width))
    cutoffs = torch.randint(2, min(side, _HIGHEST_FREQUENCY) + 1, (count,))
    field = draw_displacement_fields(cutoffs, height, width).to(pixels)
    rows = torch.linspace(-1, 1, height)
    columns = torch.linspace(-1, 1, width)
    grid = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1).to(pixels)
    return functional.grid_sample(pixels, grid + 2 * field, padding_mode="border", align_corners=True)


def draw_displacement_fields(cutoffs: Tensor, height: int, width: int) -> Tensor:
    """Draw displacement fields [N, H, W, 2], in shares of a side, with one cutoff c for each (Petrini et al. 2021).

        τ(u, v) = Σᵢⱼ Cᵢⱼ sin(iπu) sin(jπv),   Cᵢⱼ ~ N(0, T / (i² + j²)) where √(i² + j²) < c + ½, and otherwise 0

    The strength T is uniform between two bounds. The weakest field moves the centre by about half a pixel, and the
    strongest is about to fold the image over itself.
    """
    highest = int(cutoffs.max())
    cutoffs = cutoffs.view(-1, 1, 1, 1)
    weakest = 1 / (math.pi * min(height, width) ** 2 * cutoffs.log())
    strongest = (4 / (math.pi**3 * cutoffs**2 * cutoffs.log())).maximum(weakest)
    variances = weakest.lerp(strongest, torch.rand_like(weakest))
    frequencies = torch.arange(1.0, highest + 1)
    radii = frequencies.hypot(frequencies[:, None])
    amplitudes = torch.randn(len(cutoffs), 2, highest, highest) * variances.sqrt() * (radii < cutoffs + 0.5) / radii
    return (_sine_basis(highest, height).T @ amplitudes @ _sine_basis(highest, width)).movedim(1, -1)


def apply_random_colour_curves(pixels: Tensor) -> Tensor:
    """Send each channel of each image through a random curve that keeps black and white: x + Σₖ βₖ sin(πkx)."""
    count, channels = pixels.shape[:2]
    is_used = torch.arange(_HIGHEST_FREQUENCY) <= torch.randint(_HIGHEST_FREQUENCY, (count, 1, 1))
    deviations = (_CURVE_VARIANCE * torch.rand(count, 1, 1)).sqrt()
    amplitudes = torch.randn(count, channels, _HIGHEST_FREQUENCY) * deviations * is_used
    curves = (amplitudes @ _sine_basis(_HIGHEST_FREQUENCY, _CURVE_LEVELS)).to(pixels)
    levels = (pixels.flatten(2) * (_CURVE_LEVELS - 1)).round().long().clamp_(0, _CURVE_LEVELS - 1)
    return (pixels + curves.gather(2, levels).view(pixels.shape)).clamp_(0, 1)


def _blend_with_augmented_copies(pixels: Tensor) -> Tensor:
    """Blend each image with three copies of itself that had one to three random changes."""
    changes = (apply_random_filter, apply_random_warp, apply_random_colour_curves)
    count = len(pixels)
    chains = pixels.repeat(_PRIME_CHAINS, 1, 1, 1)
    lengths = torch.randint(1, _LONGEST_CHAIN + 1, (_PRIME_CHAINS * count,))
    with torch.autocast(pixels.device.type, enabled=False):
        for step in range(_LONGEST_CHAIN):
            kinds = torch.randint(len(changes), lengths.shape)
            for kind, change in enumerate(changes):
                rows = torch.where((kinds == kind) & (step < lengths))[0]
                if len(rows):
                    chains[rows] = change(chains[rows])
        weights = torch.distributions.Dirichlet(torch.ones(_PRIME_CHAINS)).sample((count,)).to(pixels)
        mixed = torch.einsum("nm,mnchw->nchw", weights, chains.unflatten(0, (_PRIME_CHAINS, count)))
    return pixels.lerp(mixed, torch.rand(count, 1, 1, 1).to(pixels)).clamp_(0, 1)


def _sine_basis(highest: int, points: int) -> Tensor:
    """Return sin(πkx) [highest, points], for k from 1 to `highest` and `points` values of x from 0 to 1."""
    return torch.sin(math.pi * torch.arange(1, highest + 1)[:, None] * torch.linspace(0, 1, points))
