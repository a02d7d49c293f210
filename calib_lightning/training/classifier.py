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
from calib_lightning.training.augmentation import jensen_shannon_loss, mixup
from calib_lightning.training.losses import class_weighted_loss, focal_loss
from calib_lightning.training.options import TrainingOptions

Batch = tuple[Tensor, Tensor]


@dataclass
class TrainingRecipe:
    """What a run's settings give a classifier. It is one attribute, so that a subclass has every other name free."""

    options: TrainingOptions = field(default_factory=TrainingOptions)
    loss: Loss | None = None
    optimizer: Callable[["Classifier"], torch.optim.Optimizer] | None = None
    class_weights: Tensor | None = None
    step_seed: int = 0
    used: set[str] = field(default_factory=set)  # Which of the methods that apply `options` have been called.


class Classifier(LightningModule):
    """The LightningModule that trains a network on batches of (pixels, labels). Subclass it for `method=custom`.

    Override any hook of Lightning's. `training_step` alone is enough, and manual optimisation and `configure_callbacks`
    work. Seeding, the learning-rate schedule, logging and checkpoints are done around it, so no override breaks them.

    Args:
        network: From pixels [N, C, H, W] in [0, 1] to logits [N, K]. It resizes and normalises them, and
            `network.backbone` is the architecture of `model=`. A subclass's further arguments come from `+method.x=`.

    Example:
        ```python
        class LogitPenalty(Classifier):
            def __init__(self, network, beta=0.01):
                super().__init__(network)
                self.beta = beta

            def training_step(self, batch, batch_idx):
                pixels, labels = batch
                logits = self(pixels)
                return self.loss(logits, labels) + self.beta * logits.square().mean()
        ```

        Saved in `my.py`, it is trained by `calib method=custom method._target_=my.LogitPenalty +method.beta=0.1`.
    """

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        self._recipe = TrainingRecipe()

    def forward(self, pixels: Tensor) -> Tensor:
        """Compute the logits of a batch, in training and in evaluation.

        Args:
            pixels: Images [N, C, H, W] in [0, 1], or their features [N, D] under `model.finetune=head`.

        Returns:
            Logits [N, K] in float32.

        Example:
            ```python
            class Softened(Classifier):
                def forward(self, pixels):
                    return super().forward(pixels) / 2
            ```
        """
        return self.network(pixels).float()

    def member_logits(self, pixels: Tensor) -> Tensor:
        """Compute the logits of each member. Evaluation averages their probabilities, and scores their disagreement.

        Args:
            pixels: A batch, as `forward` takes it.

        Returns:
            Logits [M, N, K]. By default the only member is `forward`, so M is 1.

        Example:
            ```python
            class WithMirrorImage(Classifier):
                def member_logits(self, pixels):
                    return torch.stack([self(pixels), self(pixels.flip(-1))])
            ```
        """
        return self(pixels)[None]

    def sample(self, seed: int) -> dict[str, Tensor]:
        """Draw the weights once from the method's posterior. A class that overrides it gets `method.members` draws.

        Whatever it needs beyond the weights must be in buffers, so that the checkpoint has it.

        Args:
            seed: The same seed must give the same draw. torch's own generator is seeded with it too.

        Returns:
            New values for some or all of `named_parameters()`, by name.

        Example:
            ```python
            class Jittered(Classifier):
                def sample(self, seed):
                    return {name: weight + 0.01 * torch.randn_like(weight) for name, weight in self.named_parameters()}
            ```
        """
        raise NotImplementedError

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Compute the cross-entropy, or the loss that `training.*` selects, such as focal loss or a class-weighted one.

        Args:
            logits: The logits [N, K] of a batch.
            labels: The indices [N] of the right classes.

        Returns:
            The mean over the batch, as a scalar.

        Example:
            ```python
            class WithLogitPenalty(Classifier):
                def loss(self, logits, labels):
                    return super().loss(logits, labels) + 0.01 * logits.square().mean()
            ```
        """
        recipe = self._recipe
        recipe.used.add("loss")
        if recipe.loss is not None:
            return recipe.loss(logits, labels)
        smoothing = recipe.options.label_smoothing
        gamma = recipe.options.focal_gamma
        if recipe.class_weights is not None:
            return class_weighted_loss(logits, labels, recipe.class_weights.to(logits), smoothing, gamma)
        if gamma:
            return focal_loss(logits, labels, gamma)
        return functional.cross_entropy(logits, labels, label_smoothing=smoothing)

    def training_loss(self, batch: Batch) -> Tensor:
        """Compute a batch's `loss`, with the mixup, AugMix, PRIME or adversarial training that `training.*` asks for.

        Args:
            batch: The pixels [N, C, H, W] and the labels [N].

        Returns:
            The mean over the batch, as a scalar.

        Example:
            ```python
            class WithL1Penalty(Classifier):
                def training_step(self, batch, batch_idx):
                    penalty = sum(weight.abs().sum() for weight in self.parameters())
                    return self.training_loss(batch) + 1e-5 * penalty
            ```
        """
        pixels, labels = batch
        options = self._recipe.options
        self._recipe.used.add("training_loss")
        views = options.views(pixels)  # [V, N, C, H, W]
        if options.pgd_budget:
            views = options.attacked(self, views[0], labels, self._recipe.step_seed)[None]
        if options.mixup_alpha:
            views, partner_labels, share = mixup(views, labels, options.mixup_alpha)
        outputs = self._outputs(views.flatten(0, 1)).unflatten(0, views.shape[:2])
        loss = self.loss(outputs[0], labels)
        if options.mixup_alpha:
            loss = self.loss(outputs[0], partner_labels).lerp(loss, share)
        if len(views) > 1:
            loss = loss + options.augmix_consistency * jensen_shannon_loss(self._logits(outputs))
        return loss

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        """Compute the loss to minimise, which by default is `training_loss`.

        Args:
            batch: The pixels [N, C, H, W] and the labels [N].
            batch_idx: The batch's position in the epoch.

        Returns:
            A scalar with a gradient.

        Example:
            ```python
            class OnNoisyImages(Classifier):
                def training_step(self, batch, batch_idx):
                    pixels, labels = batch
                    noisy = (pixels + 0.05 * torch.randn_like(pixels)).clamp(0, 1)
                    return self.training_loss((noisy, labels))
            ```
        """
        return self.training_loss(batch)

    def validation_step(self, batch: Batch, batch_idx: int) -> dict[str, Tensor]:
        """Predict a validation batch, from which `val_nll` and `val_accuracy` are logged.

        Args:
            batch: The pixels [N, C, H, W] and the labels [N].
            batch_idx: The batch's position in the validation split.

        Returns:
            Under "logits", the logits [N, K] of the members' mean probability.

        Example:
            ```python
            class WithLoggedConfidence(Classifier):
                def validation_step(self, batch, batch_idx):
                    outputs = super().validation_step(batch, batch_idx)
                    self.log("val_confidence", outputs["logits"].softmax(1).amax(1).mean())
                    return outputs
            ```
        """
        logits = self.member_logits(batch[0]).float()  # [M, N, K]
        return {"logits": logits[0] if len(logits) == 1 else logits.log_softmax(-1).logsumexp(0)}

    def configure_optimizers(self) -> Any:
        """Build the optimiser of `optimizer=`, over every trainable parameter of this module.

        Returns:
            The optimiser. An override may return anything that Lightning takes, and `scheduler=` scales its rates
            unless it includes schedulers.

        Example:
            ```python
            class WithRmsProp(Classifier):
                def configure_optimizers(self):
                    return torch.optim.RMSprop(self.parameters(), lr=1e-3)
            ```
        """
        if self._recipe.optimizer is None:
            raise UserError("outside a study there is no optimizer= to follow: override configure_optimizers")
        return self._recipe.optimizer(self)

    def __setattr__(self, name: str, value: Any) -> None:
        """Let `self.loss = nn.CrossEntropyLoss()` work. The method of that name would hide a submodule."""
        super().__setattr__(name, value)
        if name == "loss":
            vars(self)[name] = value

    def _outputs(self, pixels: Tensor) -> Tensor:
        """Return the outputs that `loss` takes. They are the logits, except in evidential learning."""
        return self(pixels)

    def _logits(self, outputs: Tensor) -> Tensor:
        """Turn the result of `_outputs` into logits."""
        return outputs
