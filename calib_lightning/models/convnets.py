"""Our own convolutional networks."""

from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from calib_lightning.base import UserError

_PATCH = 2
_VARIANCE_FLOOR = 1e-3  # About two grey levels, so that whitening does not magnify rounding.
_FEATURE_SCALE = 0.25  # Maxima are large, and would give the head too steep a loss for the other layers' rate.

_STAGES = ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))  # Width and number of convolutions.


def convolution_stages(channels: int, widths: Sequence[int], round_up: bool = True) -> nn.Module:
    """Two convolutions for each width. Each stage halves the feature maps, and rounds an odd side up or down."""
    stages = []
    for before, width in zip([channels, *widths], widths, strict=False):
        stages.append(
            nn.Sequential(
                nn.Conv2d(before, width, 3, padding=1, bias=False),
                nn.MaxPool2d(2, ceil_mode=round_up),  # Pooling first leaves BatchNorm a quarter of the pixels.
                nn.BatchNorm2d(width),
                nn.ReLU(inplace=True),
                nn.Conv2d(width, width, 3, padding=1, bias=False),
                nn.BatchNorm2d(width),
                nn.ReLU(inplace=True),
            )
        )
    return nn.Sequential(*stages)


def small_cnn(num_classes: int, channels: int, widths: Sequence[int]) -> nn.Module:
    """Two convolutions for each width, then global average pooling, so that any image size fits."""
    return nn.Sequential(
        OrderedDict(
            features=convolution_stages(channels, widths),
            pool=nn.AdaptiveAvgPool2d(1),
            flatten=nn.Flatten(),
            head=nn.Linear(widths[-1], num_classes),
        )
    )


def mnist_cnn(num_classes: int, channels: int, image_size: int, dropout: float) -> nn.Module:
    """The network of Pautsch et al. 2023: 110,986 parameters on MNIST."""
    return nn.Sequential(
        OrderedDict(
            features=nn.Sequential(
                nn.Conv2d(channels, 32, 3),
                nn.ReLU(inplace=True),
                nn.Conv2d(32, 64, 3),
                nn.MaxPool2d(2),  # It commutes with the ReLU, which then has a quarter of the pixels.
                nn.ReLU(inplace=True),
            ),
            dropout=nn.Dropout(dropout),
            flatten=nn.Flatten(),
            head=nn.Linear(64 * ((image_size - 4) // 2) ** 2, num_classes),
        )
    )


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


def vgg16(num_classes: int, channels: int, batch_norm: bool, dropout: float) -> nn.Module:
    features = nn.Sequential()
    for width, convolutions in _STAGES:
        for _ in range(convolutions):
            convolution = nn.Conv2d(channels, width, 3, padding=1)
            # With torch's default, the signal dies out in thirteen layers that have no BatchNorm.
            nn.init.kaiming_normal_(convolution.weight, mode="fan_out", nonlinearity="relu")
            assert convolution.bias is not None
            nn.init.zeros_(convolution.bias)
            features.append(convolution)
            if batch_norm:
                features.append(nn.BatchNorm2d(width))
            features.append(nn.ReLU(inplace=True))
            channels = width
        features.append(nn.MaxPool2d(2, ceil_mode=True))
    hidden = [layer for _ in range(2) for layer in (nn.Dropout(dropout), nn.Linear(512, 512), nn.ReLU(inplace=True))]
    return nn.Sequential(
        OrderedDict(
            features=features,
            pool=nn.AdaptiveAvgPool2d(1),
            flatten=nn.Flatten(),
            hidden=nn.Sequential(*hidden),
            head=nn.Linear(512, num_classes),
        )
    )


def _convolution(before: int, after: int, kernel: int, stride: int = 1) -> nn.Conv2d:
    layer = nn.Conv2d(before, after, kernel, stride, padding=kernel // 2, bias=False)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return layer


class _Block(nn.Module):
    def __init__(self, before: int, width: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        if bottleneck:
            shapes = [(before, width, 1, 1), (width, width, 3, stride), (width, 4 * width, 1, 1)]
        else:
            shapes = [(before, width, 3, stride), (width, width, 3, 1)]
        self.channels = shapes[-1][1]
        self.residual = nn.Sequential()
        for shape in shapes:
            self.residual.extend([nn.BatchNorm2d(shape[0]), nn.ReLU(inplace=True), _convolution(*shape)])
        unchanged = stride == 1 and before == self.channels
        self.shortcut = nn.Identity() if unchanged else _convolution(before, self.channels, 1, stride)

    def forward(self, features: Tensor) -> Tensor:
        return self.shortcut(features) + self.residual(features)


def preresnet(num_classes: int, channels: int, depth: int) -> nn.Module:
    """A depth of 9n + 2 from 47 up has bottleneck blocks, as SWAG's 110 and 164 do. Any other 6n + 2 has basic ones."""
    bottleneck = depth >= 47 and depth % 9 == 2
    blocks, spare = divmod(depth - 2, 9 if bottleneck else 6)
    if spare or blocks < 1:
        raise UserError(f"model.depth={depth}: use 6n + 2 (8, 14, 20, …) or, from 47 up, 9n + 2 (56, 110, 164, …)")
    stem, channels = _convolution(channels, 16, 3), 16
    stages = nn.Sequential()
    for width, stride in ((16, 1), (32, 2), (64, 2)):
        stage = nn.Sequential()
        for index in range(blocks):
            block = _Block(channels, width, stride if index == 0 else 1, bottleneck)
            stage.append(block)
            channels = block.channels
        stages.append(stage)
    return nn.Sequential(
        OrderedDict(
            stem=stem,
            stages=stages,
            norm=nn.BatchNorm2d(channels),
            activation=nn.ReLU(inplace=True),
            pool=nn.AdaptiveAvgPool2d(1),
            flatten=nn.Flatten(),
            head=nn.Linear(channels, num_classes),
        )
    )
