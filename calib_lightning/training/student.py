"""The LightningModule of distillation (Hinton et al. 2015)."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from calib_lightning.training.classifier import Batch, Classifier


class Student(Classifier):
    """Learns a teacher's probabilities, and no label.

    A teacher has learnt its training images by heart, so its doubt shows only away from them. Both therefore see the
    same augmented and blended images (Beyer et al. 2022).
    """

    def __init__(self, network: nn.Module, teacher: nn.Module, mixup_alpha: float) -> None:
        super().__init__(network)
        self._mixup_alpha = mixup_alpha
        self._teach = teacher.__call__  # As a submodule, it would be in the optimiser and the checkpoints.

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        pixels = batch[0]
        if self._mixup_alpha:  # Each image has a weight of its own, so that BatchNorm's statistics suit all batches.
            shares = torch.distributions.Beta(self._mixup_alpha, self._mixup_alpha).sample((len(pixels),))
            pixels = pixels.roll(1, 0).lerp(pixels, shares.to(pixels).view(-1, *[1] * (pixels.ndim - 1)))
        with torch.no_grad():
            taught = self._teach(pixels)
        return functional.kl_div(self(pixels).log_softmax(1), taught, reduction="batchmean", log_target=True)
