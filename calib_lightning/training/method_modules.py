"""The LightningModules of evidential learning, binary evidential learning and distillation."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from calib_lightning.predictors import Dirichlet, OneVsRest
from calib_lightning.training.classifier import Batch, Classifier
from calib_lightning.training.losses import correct_evidence_loss, evidential_loss


class EvidentialClassifier(Classifier):
    """A classifier whose outputs are the evidence for a Dirichlet over the classes (Sensoy et al. 2018)."""

    def __init__(
        self,
        network: nn.Module,
        readout: Dirichlet | OneVsRest,
        kl_weight: float,
        kl_epochs: int,
        correct_evidence_weight: float = 0,
    ) -> None:
        super().__init__(network)
        self.readout = readout
        self._kl_weight = kl_weight
        self._kl_epochs = kl_epochs
        self._correct_evidence_weight = correct_evidence_weight

    def forward(self, pixels: Tensor) -> Tensor:
        return self._logits(self._outputs(pixels))

    def _outputs(self, pixels: Tensor) -> Tensor:
        return self.network(pixels).float()

    def _logits(self, outputs: Tensor) -> Tensor:
        return self.readout.logits(outputs)

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Return the mean evidential loss. Each row of `outputs` gives one Dirichlet."""
        log_alpha = self.readout.log_alpha(outputs).view_as(outputs)
        loss = evidential_loss(log_alpha, labels, self._annealed_kl_weight())
        if not self._correct_evidence_weight:
            return loss
        return loss + self._correct_evidence_weight * correct_evidence_loss(self.readout.log_evidence(outputs), labels)

    def _annealed_kl_weight(self) -> float:
        """Return the KL term's weight, which rises linearly from 0 and reaches `kl_weight` after `kl_epochs`."""
        return self._kl_weight * (min(1, self.current_epoch / self._kl_epochs) if self._kl_epochs else 1)


class BinaryEvidentialClassifier(EvidentialClassifier):
    """An evidential classifier that asks a yes/no question for each class, and so has 2K outputs."""

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Sum the losses of the K yes/no classifiers, so that separate networks learn as if each were trained alone."""
        classes = outputs.shape[1] // 2
        return classes * super().loss(outputs.reshape(-1, 2), functional.one_hot(labels, classes).flatten())


class Student(Classifier):
    """A classifier that learns a teacher's probabilities, and no label, by minimising KL(teacher ‖ student).

    A teacher has learnt its training images by heart, so its doubt shows only away from them. Both therefore see the
    same augmented and blended images (Beyer et al. 2022).
    """

    def __init__(self, network: nn.Module, teacher: nn.Module, mixup_alpha: float) -> None:
        super().__init__(network)
        self._mixup_alpha = mixup_alpha
        self._run_teacher = teacher.__call__  # As a submodule, it would be in the optimiser and the checkpoints.

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        pixels = batch[0]
        if self._mixup_alpha:  # Each image has a weight of its own, so that BatchNorm's statistics suit all batches.
            shares = torch.distributions.Beta(self._mixup_alpha, self._mixup_alpha).sample((len(pixels),))
            shape = (len(pixels),) + (1,) * (pixels.ndim - 1)  # [N, 1, 1, 1] for images, and [N, 1] for features.
            pixels = pixels.roll(1, 0).lerp(pixels, shares.to(pixels).view(shape))
        with torch.no_grad():
            teacher_log_probs = self._run_teacher(pixels)
        return functional.kl_div(self(pixels).log_softmax(1), teacher_log_probs, reduction="batchmean", log_target=True)
