"""A model with dropout that signals its own process at a chosen forward pass.

STOP_AT=train:20 means the twentieth pass in training mode; STOP_AT=eval:20, in evaluation mode.
Of several ranks, the last is stopped.
"""

import os
import signal
from collections import Counter

from torch import nn

from calib_lightning.models.convnets import small_cnn

passes = Counter()


class Model(nn.Module):
    def __init__(self, num_classes, in_channels):
        super().__init__()
        self.layers = nn.Sequential(nn.Dropout(0.1), small_cnn(num_classes, in_channels, [6, 12]))

    def forward(self, pixels):
        mode = "train" if self.training else "eval"
        passes[mode] += 1
        is_last = int(os.environ.get("RANK", 0)) + 1 == int(os.environ.get("WORLD_SIZE", 1))
        if is_last and os.environ.get("STOP_AT") == f"{mode}:{passes[mode]}":
            os.kill(os.getpid(), getattr(signal, os.environ["STOP_WITH"]))
        return self.layers(pixels)
