"""The pre-activation ResNet for small images (He et al. 2016, "Identity Mappings in Deep Residual Networks")."""

from collections import OrderedDict

from torch import Tensor, nn

from calib_lightning.base.errors import UserError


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
