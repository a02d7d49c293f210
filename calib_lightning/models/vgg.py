"""VGG16 (Simonyan and Zisserman 2015) with the 512-wide classifier that SWAG's CIFAR results use."""

from collections import OrderedDict

from torch import nn

_STAGES = ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))  # Width and number of convolutions.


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
