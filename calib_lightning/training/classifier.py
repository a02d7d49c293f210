"""The LightningModule that every method trains, and that users subclass for a method of their own."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from pytorch_lightning import LightningModule
from torch import Tensor, nn
from torch.nn import functional

from calib_lightning.base import UserError
from calib_lightning.contracts import Loss
from calib_lightning.training.augmentation import jensen_shannon, mixup
from calib_lightning.training.losses import class_weighted_loss, focal_loss
from calib_lightning.training.options import TrainingOptions

Batch = tuple[Tensor, Tensor]


@dataclass
class Recipe:
    """What a run's settings give a classifier. It is one attribute, so that a subclass has every other name free."""

    options: TrainingOptions = field(default_factory=TrainingOptions)
    loss: Loss | None = None
    optimizer: Callable[["Classifier"], torch.optim.Optimizer] | None = None
    class_weights: Tensor | None = None
    step_seed: int = 0
    used: set[str] = field(default_factory=set)  # Which of the methods that apply `options` have been called.


class Classifier(LightningModule):
    """Trains a network on batches of (pixels, labels). Subclass it for `method=custom`.

    Override any hook of Lightning's. `training_step` alone is enough, and manual optimisation and `configure_callbacks`
    work. Seeding, the learning-rate schedule, logging and checkpoints are done around it, so no override breaks them.

    Args:
        network: From pixels [N, C, H, W] in [0, 1] to logits [N, K]. It resizes and normalises them, and
            `network.backbone` is the architecture of `model=`. A subclass's further arguments come from `+method.x=`.
    """

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        self._recipe = Recipe()

    def forward(self, pixels: Tensor) -> Tensor:
        """Pixels [N, C, H, W] in [0, 1] → logits [N, K]."""
        return self.network(pixels).float()

    def member_logits(self, pixels: Tensor) -> Tensor:
        """Pixels → the logits [M, N, K] whose probabilities are averaged in evaluation. By default, M is 1."""
        return self(pixels)[None]

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The batch's mean cross-entropy, or what `training.*` makes of it, such as with class weights."""
        recipe = self._recipe
        recipe.used.add("loss")
        if recipe.loss is not None:
            return recipe.loss(logits, labels)
        if recipe.class_weights is not None:
            smoothing, gamma = recipe.options.label_smoothing, recipe.options.focal_gamma
            return class_weighted_loss(logits, labels, recipe.class_weights.to(logits), smoothing, gamma)
        if recipe.options.focal_gamma:
            return focal_loss(logits, labels, recipe.options.focal_gamma)
        return functional.cross_entropy(logits, labels, label_smoothing=recipe.options.label_smoothing)

    def training_loss(self, batch: Batch) -> Tensor:
        """The `loss` of a batch, with the mixup, AugMix, PRIME or adversarial training that `training.*` asks for."""
        (pixels, labels), options = batch, self._recipe.options
        self._recipe.used.add("training_loss")
        views = options.views(pixels)
        if options.pgd_budget:
            views = options.attacked(self, views[0], labels, self._recipe.step_seed)[None]
        if options.mixup_alpha:
            views, others, share = mixup(views, labels, options.mixup_alpha)
        outputs = self._outputs(views.flatten(0, 1)).unflatten(0, views.shape[:2])
        loss = self.loss(outputs[0], labels)
        if options.mixup_alpha:
            loss = self.loss(outputs[0], others).lerp(loss, share)
        if len(views) > 1:
            loss = loss + options.augmix_consistency * jensen_shannon(self._logits(outputs))
        return loss

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        """Returns the loss to minimise."""
        return self.training_loss(batch)

    def validation_step(self, batch: Batch, batch_idx: int) -> dict[str, Tensor]:
        """Returns the pooled `logits` [N, K], from which `val_nll` and `val_accuracy` are logged."""
        members = self.member_logits(batch[0]).float()
        return {"logits": members[0] if len(members) == 1 else members.log_softmax(-1).logsumexp(0)}

    def configure_optimizers(self) -> Any:
        """Returns the optimiser of `optimizer=`, over every trainable parameter of this module."""
        if self._recipe.optimizer is None:
            raise UserError("outside a study there is no optimizer= to follow: override configure_optimizers")
        return self._recipe.optimizer(self)

    def __setattr__(self, name: str, value: Any) -> None:
        """Lets `self.loss = nn.CrossEntropyLoss()` work. The method of that name would hide a submodule."""
        super().__setattr__(name, value)
        if name == "loss":
            vars(self)[name] = value

    def _outputs(self, pixels: Tensor) -> Tensor:
        """What `loss` takes. Only in evidential learning are they not the logits."""
        return self(pixels)

    def _logits(self, outputs: Tensor) -> Tensor:
        return outputs
