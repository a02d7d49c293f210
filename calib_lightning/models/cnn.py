"""Two small convolutional networks."""

from collections import OrderedDict
from collections.abc import Sequence

from torch import nn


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
