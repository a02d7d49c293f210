"""The built-in convolutional networks: three small CNNs, VGG-16 and pre-activation ResNets."""

from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from calib_lightning.base import UserError

_WHITENING_PATCH = 2  # The side of the patches that are whitened, in pixels.
# Added to each whitened channel's variance. It is about two grey levels, so that whitening does not magnify rounding.
_VARIANCE_FLOOR = 1e-3
# Multiplies the pooled maxima. They are large, and would give the head too steep a loss for the other layers' rate.
_FEATURE_SCALE = 0.25
_VGG16_STAGES = ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))  # Each stage's width and number of convolutions.


def convolution_stages(channels: int, widths: Sequence[int], round_up: bool = True) -> nn.Module:
    """Build a stage of two convolutions for each width. Each halves the feature maps, rounding up or down."""
    stages = []
    for in_channels, width in zip([channels, *widths], widths, strict=False):
        stages.append(
            nn.Sequential(
                nn.Conv2d(in_channels, width, 3, padding=1, bias=False),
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
    """Build a CNN of two convolutions for each width, then global average pooling, so that any image size fits."""
    return nn.Sequential(
        OrderedDict(
            features=convolution_stages(channels, widths),
            pool=nn.AdaptiveAvgPool2d(1),
            flatten=nn.Flatten(),
            head=nn.Linear(widths[-1], num_classes),
        )
    )


def mnist_cnn(num_classes: int, channels: int, image_size: int, dropout: float) -> nn.Module:
    """Build the network of Pautsch et al. 2023, which has 110,986 parameters on MNIST."""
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
    """Return the orthonormal DCT-II, [size, size]: row k is cos(π k (n + ½) / size), scaled to unit length."""
    index = torch.arange(size)
    waves = torch.cos(torch.pi * index[:, None] * (index + 0.5) / size)
    return functional.normalize(waves, dim=1)


class Whitening(nn.Module):
    """A layer with nothing to train, from each 2 × 2 patch to channels of unit variance that hardly correlate.

    The principal components of such patches of photographs are close to their cosine transform over rows, columns and
    colours. So it needs no pass over the data, and BatchNorm finds each component's variance.
    """

    filters: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        colour_basis = cosine_basis(channels)
        spatial_basis = cosine_basis(_WHITENING_PATCH)
        filters = torch.einsum("ac,bi,dj->abdcij", colour_basis, spatial_basis, spatial_basis)
        self.register_buffer("filters", filters.flatten(0, 2).contiguous())
        self.norm = nn.BatchNorm2d(len(self.filters), _VARIANCE_FLOOR, affine=False)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.norm(functional.conv2d(pixels, self.filters))


class ScaledMaxPool(nn.Module):
    """Global max pooling from feature maps [N, C, H, W] to a fixed share of each one's maximum, [N, C]."""

    def forward(self, maps: Tensor) -> Tensor:
        return _FEATURE_SCALE * maps.amax((2, 3))


def fast_cnn(num_classes: int, channels: int, widths: Sequence[int]) -> nn.Module:
    """Build a CNN that whitens its input, then has two convolutions for each width, which start as the identity."""
    whitening = Whitening(channels)
    features = convolution_stages(len(whitening.filters), widths, round_up=False)  # A quarter less work at 32 pixels.
    for layer in features.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.dirac_(layer.weight[: layer.in_channels])
    head = nn.Linear(widths[-1], num_classes)
    return nn.Sequential(OrderedDict(whitening=whitening, features=features, pool=ScaledMaxPool(), head=head))


def vgg16(num_classes: int, channels: int, batch_norm: bool, dropout: float) -> nn.Module:
    """Build VGG-16 with global average pooling and two hidden layers of 512 units, so that any image size fits."""
    features = nn.Sequential()
    for width, convolutions in _VGG16_STAGES:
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
    hidden = nn.Sequential()
    for _ in range(2):
        hidden.extend([nn.Dropout(dropout), nn.Linear(512, 512), nn.ReLU(inplace=True)])
    return nn.Sequential(
        OrderedDict(
            features=features,
            pool=nn.AdaptiveAvgPool2d(1),
            flatten=nn.Flatten(),
            hidden=hidden,
            head=nn.Linear(512, num_classes),
        )
    )


def preresnet(num_classes: int, channels: int, depth: int) -> nn.Module:
    """Build a pre-activation ResNet of three stages.

    A depth of 9n + 2 from 47 up has bottleneck blocks, as SWAG's 110 and 164 do. Any other 6n + 2 has basic ones.
    """
    bottleneck = depth >= 47 and depth % 9 == 2
    blocks, spare_layers = divmod(depth - 2, 9 if bottleneck else 6)
    if spare_layers or blocks < 1:
        raise UserError(f"model.depth={depth}: use 6n + 2 (8, 14, 20, …) or, from 47 up, 9n + 2 (56, 110, 164, …)")
    stem = _convolution(channels, 16, 3)
    channels = stem.out_channels
    stages = nn.Sequential()
    for width, stride in ((16, 1), (32, 2), (64, 2)):
        stage = nn.Sequential()
        for index in range(blocks):
            block = _PreActivationBlock(channels, width, stride if index == 0 else 1, bottleneck)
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


class _PreActivationBlock(nn.Module):
    """A residual block with BatchNorm and a ReLU before each convolution. It puts out `channels` feature maps."""

    def __init__(self, in_channels: int, width: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        # Each convolution's input channels, output channels, kernel size and stride.
        if bottleneck:
            shapes = [(in_channels, width, 1, 1), (width, width, 3, stride), (width, 4 * width, 1, 1)]
        else:
            shapes = [(in_channels, width, 3, stride), (width, width, 3, 1)]
        self.channels = shapes[-1][1]
        self.residual = nn.Sequential()
        for shape in shapes:
            self.residual.extend([nn.BatchNorm2d(shape[0]), nn.ReLU(inplace=True), _convolution(*shape)])
        keeps_shape = stride == 1 and in_channels == self.channels
        self.shortcut = nn.Identity() if keeps_shape else _convolution(in_channels, self.channels, 1, stride)

    def forward(self, features: Tensor) -> Tensor:
        return self.shortcut(features) + self.residual(features)


def _convolution(in_channels: int, out_channels: int, kernel: int, stride: int = 1) -> nn.Conv2d:
    """Build a padded convolution with He initialisation and no bias."""
    layer = nn.Conv2d(in_channels, out_channels, kernel, stride, padding=kernel // 2, bias=False)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return layer
