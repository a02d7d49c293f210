"""A network for small images that learns in few epochs, after Page's ResNet-9 and Jordan's airbench (2024)."""

from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from calib_lightning.models.cnn import convolution_stages

_PATCH = 2
_VARIANCE_FLOOR = 1e-3  # About two grey levels, so that whitening does not magnify rounding.
_FEATURE_SCALE = 0.25  # Maxima are large, and would give the head too steep a loss for the other layers' rate.


def cosine_basis(size: int) -> Tensor:
    """The orthonormal DCT-II, [size, size], with a frequency in each row."""
    index = torch.arange(size)
    waves = torch.cos(torch.pi * index[:, None] * (index + 0.5) / size)
    return functional.normalize(waves, dim=1)


class Whitening(nn.Module):
    """Turns each 2 × 2 patch into channels of unit variance that hardly correlate. It has nothing to train.

    The principal components of such patches of photographs are close to their cosine transform over rows, columns and
    colours. So it needs no pass over the data, and BatchNorm finds each component's variance.
    """

    filters: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        filters = torch.einsum("ac,bi,dj->abdcij", cosine_basis(channels), *[cosine_basis(_PATCH)] * 2)
        self.register_buffer("filters", filters.flatten(0, 2).contiguous())
        self.norm = nn.BatchNorm2d(len(self.filters), _VARIANCE_FLOOR, affine=False)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.norm(functional.conv2d(pixels, self.filters))


class ScaledMaxPool(nn.Module):
    """Feature maps [N, C, H, W] → a fixed share of each one's maximum, [N, C]."""

    def forward(self, maps: Tensor) -> Tensor:
        return _FEATURE_SCALE * maps.amax((2, 3))


def fast_cnn(num_classes: int, channels: int, widths: Sequence[int]) -> nn.Module:
    """Whitening, then two convolutions for each width. Each convolution starts by passing its input on unchanged."""
    whitening = Whitening(channels)
    features = convolution_stages(len(whitening.filters), widths, round_up=False)  # A quarter less work at 32 pixels.
    for layer in (each for each in features.modules() if isinstance(each, nn.Conv2d)):
        nn.init.dirac_(layer.weight[: layer.in_channels])
    head = nn.Linear(widths[-1], num_classes)
    return nn.Sequential(OrderedDict(whitening=whitening, features=features, pool=ScaledMaxPool(), head=head))
