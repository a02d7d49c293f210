"""The LightningModule that trains a classifier by cross-entropy, with SGD or Adam."""

from collections.abc import Callable
from typing import Any

import torch
from pytorch_lightning import LightningModule
from torch import Tensor, nn
from torch.nn import functional
from torchmetrics import MeanMetric

from calib_lightning.base.errors import UserError
from calib_lightning.base.hashing import derive_seed
from calib_lightning.data.loaders import TrainingLoader
from calib_lightning.models.network import networks_in
from calib_lightning.predictors.readouts import Readout, SoftmaxMean
from calib_lightning.runtime import distributed
from calib_lightning.training.augmentation import augmix, jensen_shannon, mixup
from calib_lightning.training.diagnostics import collection_diagnostics
from calib_lightning.training.losses import focal_loss
from calib_lightning.training.optimizers import OptimizerSettings, Schedule
from calib_lightning.training.options import TrainingOptions

_CHECK_ON_CPU, _CHECK_ON_GPU = 25, 1000  # Steps between looks at the loss, each of which stalls a GPU.


class Classifier(LightningModule):
    """The randomness and learning rate of an epoch depend on its number alone, which makes resuming exact."""

    def __init__(
        self, network: nn.Module, optimizer: OptimizerSettings, options: TrainingOptions, schedule: Schedule, seed: int
    ) -> None:
        super().__init__()
        self.network = network
        self.readout: Readout = SoftmaxMean()
        self.optimizer_settings, self.options, self.schedule, self.seed = optimizer, options, schedule, seed
        self.history: list[dict[str, float]] = []
        self.validation = torch.nn.ModuleDict({name: MeanMetric("disable") for name in ("val_nll", "val_accuracy")})
        self._losses: list[Tensor] = []
        self._rate = optimizer.lr
        self.has_begun = False
        self.on_history: Callable[[list[dict[str, float]]], None] = lambda _: None  # Called after each epoch.

    def forward(self, pixels: Tensor) -> Tensor:
        """Logits [N, K]."""
        return self.readout.logits(self.network(pixels).float())

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        if self.options.focal_gamma:
            return focal_loss(outputs, labels, self.options.focal_gamma)
        return functional.cross_entropy(outputs, labels, label_smoothing=self.options.label_smoothing)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        # Lightning will not clip for a fused optimiser, and fused SGD fails on a parameter that is used only at times.
        fused = not self.trainer.gradient_clip_val and all(each.is_built_in for each in networks_in(self))
        return self.optimizer_settings.build(self.network, fused and self.device.type in ("cpu", "cuda"))

    def on_train_epoch_start(self) -> None:
        torch.manual_seed(self._seed("dropout"))
        loader = self.trainer.train_dataloader
        assert isinstance(loader, TrainingLoader)
        loader.epoch = self.current_epoch
        self._losses, self.has_begun, self._whole_batch = [], True, loader.batch_size

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self._rate = self.schedule(self.current_epoch + batch_idx / self.trainer.num_training_batches)
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = self._rate * group["factor"]

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        pixels, labels = batch
        views = self._views(pixels, labels, batch_idx)
        if self.options.mixup_alpha:
            views, others, share = mixup(views, labels, self.options.mixup_alpha)
        outputs = self.network(views.flatten(0, 1)).float().unflatten(0, views.shape[:2])
        loss = self.loss(outputs[0], labels)
        if self.options.mixup_alpha:
            loss = self.loss(outputs[0], others).lerp(loss, share)
        if len(views) > 1:
            loss = loss + self.options.augmix_consistency * jensen_shannon(self.readout.logits(outputs))
        if distributed.size() > 1:  # DDP takes the plain mean over ranks, whose shares may differ by an image.
            loss = loss * (len(labels) * distributed.size() / self._whole_batch)
        self._losses.append(loss.detach())
        if len(self._losses) % (steps := _CHECK_ON_CPU if loss.is_cpu else _CHECK_ON_GPU) == 0:
            self._require_finite(self._losses[-steps:])
        return loss

    def on_validation_epoch_start(self) -> None:
        for metric in self.validation.values():
            assert isinstance(metric, MeanMetric)
            metric.reset()

    def validation_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> None:
        pixels, labels = batch
        logits = self(pixels)
        self.validation["val_nll"](functional.cross_entropy(logits, labels, reduction="none"))
        self.validation["val_accuracy"]((logits.argmax(1) == labels).float())

    def on_train_epoch_end(self) -> None:
        # This hook runs before the checkpoint is saved, so a diverged epoch never replaces a good one.
        self._require_finite([*self._losses, *(parameter.sum() for parameter in self.parameters())])
        row = {"lr": self._rate, "train_loss": float(self.trainer.strategy.reduce(torch.stack(self._losses).mean()))}
        for name, metric in self.validation.items():
            assert isinstance(metric, MeanMetric)
            if metric.update_called:
                row[name] = metric.compute().item()
                metric.reset()
        self.log_dict(row, sync_dist=True)
        self.history.append({"epoch": self.current_epoch + 1, **row, **collection_diagnostics(self.trainer)})
        self.on_history(self.history)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["history"] = self.history

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.history = checkpoint["history"]

    def _views(self, pixels: Tensor, labels: Tensor, batch_idx: int) -> Tensor:
        """[V, N, C, H, W]. The first is scored against the labels, and any others should agree with it."""
        if self.options.augmix and self.options.augmix_consistency:
            return torch.stack([pixels, augmix(pixels), augmix(pixels)])
        pixels = augmix(pixels) if self.options.augmix else pixels
        return self.options.inputs(self, pixels, labels, self._seed("pgd", batch_idx))[None]

    def _seed(self, purpose: str, *parts: int) -> int:
        """For this epoch and rank."""
        return derive_seed(self.seed, purpose, self.current_epoch, *parts) + distributed.rank()

    def _require_finite(self, values: list[Tensor]) -> None:
        if torch.stack([value.float() for value in values]).isfinite().all():
            return
        if self.current_epoch == 0 and not self._losses[0].isfinite():
            cause = "it was so before any step, so the model itself gives NaN or infinity: check it and its weights"
        else:
            setting = "method.collection_lr" if self._rate > self.schedule.initial else "optimizer.lr"
            cause = f"the learning rate ({self._rate:.3g}) is probably too high: lower {setting}"
            if self.trainer.precision.startswith("16"):
                cause += ", or use trainer.precision=bf16-mixed, since float16 overflows easily"
        raise UserError(f"the loss turned NaN or infinite in epoch {self.current_epoch + 1}; {cause}")
