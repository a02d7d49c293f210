"""The architectures of other people's checkpoints. Their layers have the names that those files give them."""

from collections import OrderedDict

from torch import Tensor, nn
from torch.nn import functional


class _ResidualBlock(nn.Module):
    """Two convolutions, and a shortcut with no weights: option A of He et al. 2016."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.stride = width // inputs  # Where the width doubles, the sides halve.
        self.new_channels = width - inputs
        self.conv1 = nn.Conv2d(inputs, width, 3, self.stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(width)

    def forward(self, features: Tensor) -> Tensor:
        residual = self.bn2(self.conv2(self.bn1(self.conv1(features)).relu()))
        subsampled = features[:, :, :: self.stride, :: self.stride]
        zeros = self.new_channels // 2  # The checkpoints have half of the new channels on each side of the old.
        return (residual + functional.pad(subsampled, (0, 0, 0, 0, zeros, zeros))).relu()


def cifar_resnet(depth: int) -> nn.Module:
    """Build the CIFAR-10 ResNet of He et al. 2016, section 4.2: depth = 6n + 2, for n blocks at each of 3 widths."""
    blocks = (depth - 2) // 6

    def stage(inputs: int, width: int) -> nn.Module:
        return nn.Sequential(_ResidualBlock(inputs, width), *(_ResidualBlock(width, width) for _ in range(blocks - 1)))

    return _named(
        conv1=nn.Conv2d(3, 16, 3, padding=1, bias=False),
        bn1=nn.BatchNorm2d(16),
        relu=nn.ReLU(),
        layer1=stage(16, 16),
        layer2=stage(16, 32),
        layer3=stage(32, 64),
        pool=nn.AdaptiveAvgPool2d(1),
        flatten=nn.Flatten(),
        linear=nn.Linear(64, 10),
    )


def fast_mnist() -> nn.Module:
    """Build the MNIST network of Wong et al. 2020: two strided convolutions, and 100 hidden units."""
    layers: list[nn.Module] = []
    for inputs, width in ((1, 16), (16, 32)):
        layers += [nn.Conv2d(inputs, width, kernel_size=4, stride=2, padding=1), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(1568, 100), nn.ReLU(), nn.Linear(100, 10))


def trades_mnist() -> nn.Module:
    """Build the MNIST network of Zhang et al. 2019: four convolutions and three linear layers."""
    convolutions: dict[str, nn.Module] = {}
    for number, (inputs, width) in enumerate(((1, 32), (32, 32), (32, 64), (64, 64)), start=1):
        convolutions[f"conv{number}"] = nn.Conv2d(inputs, width, kernel_size=3)
        if number % 2 == 0:  # A maximum and a ReLU commute, and this order is quicker.
            convolutions[f"pool{number}"] = nn.MaxPool2d(2)
        convolutions[f"relu{number}"] = nn.ReLU()
    head = _named(
        fc1=nn.Linear(1024, 200), relu1=nn.ReLU(), fc2=nn.Linear(200, 200), relu2=nn.ReLU(), fc3=nn.Linear(200, 10)
    )
    return _named(feature_extractor=_named(**convolutions), flatten=nn.Flatten(), classifier=head)


def _named(**layers: nn.Module) -> nn.Module:
    """Chain the layers under these names."""
    return nn.Sequential(OrderedDict(layers))
