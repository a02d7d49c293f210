"""Methods, losses and transforms as users write them, sound and broken."""

import copy
import random

import numpy as np
import torch
from pytorch_lightning import Callback, LightningModule
from torch import nn
from torch.nn import functional

from calib_lightning import Classifier

seen = []


class Plain(Classifier):
    def training_step(self, batch, batch_idx):
        pixels, labels = batch
        return functional.cross_entropy(self(pixels), labels)


class Busy(Classifier):
    """It overrides hooks with no call to super(), takes common names, and draws on every global generator."""

    def __init__(self, network, noise=0.1):
        super().__init__(network)
        self.save_hyperparameters()
        self.loss, self.history, self.options = nn.CrossEntropyLoss(label_smoothing=0.5), None, None
        self.average = copy.deepcopy(network).requires_grad_(False)

    def forward(self, pixels):
        return (self.network if self.training else self.average)(pixels)

    def training_step(self, batch):
        noise = self.hparams.noise * np.random.rand() * random.random()
        loss = self.loss(self(batch[0] + noise * torch.randn_like(batch[0])), batch[1])
        self.log("train_loss", loss)
        return {"loss": loss}

    def on_train_epoch_start(self): ...

    def on_train_batch_start(self, batch, batch_idx): ...

    def on_save_checkpoint(self, checkpoint): ...

    def on_train_epoch_end(self):
        self.log("twice_the_epoch", 2.0 * self.current_epoch)

    def on_train_end(self):
        self.average.load_state_dict(self.network.state_dict())

    def configure_callbacks(self):
        return RatesInUse()


class RatesInUse(Callback):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        seen.append(optimizer.param_groups[0]["lr"])


class OwnOptimizer(Classifier):
    def __init__(self, network, halves=False):
        super().__init__(network)
        self.halves = halves

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.2)
        return ([optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]) if self.halves else optimizer


class Manual(Classifier):
    automatic_optimization = False

    def __init__(self, network, steps=True):
        super().__init__(network)
        self.steps = steps

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers(use_pl_optimizer=False)  # Lightning then counts no step.
        optimizer.zero_grad()
        self.manual_backward(self.training_loss(batch))
        if self.steps:
            optimizer.step()


class NoClassifier(LightningModule): ...


class NoLoss(Classifier):
    def training_step(self, batch, batch_idx): ...


class LossOfEachImage(Classifier):
    def training_step(self, batch, batch_idx):
        return functional.cross_entropy(self(batch[0]), batch[1], reduction="none")


class Number(Classifier):
    def training_step(self, batch, batch_idx):
        return self.training_loss(batch).item()


class OtherArguments(Classifier):
    def training_step(self, pixels, labels, batch_idx): ...


class Probabilities(Classifier):
    def forward(self, pixels):
        return self.network(pixels).softmax(1)


class MembersLast(Classifier):
    def member_logits(self, pixels):
        return torch.stack([self(pixels)] * 2, 1)


class LateLayer(Classifier):
    def setup(self, stage):
        self.extra = nn.Linear(2, 2)


class OwnObjectInCheckpoint(Classifier):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["mine"] = RatesInUse()


def smoothed(logits, labels, amount=0.0):
    return functional.cross_entropy(logits, labels, label_smoothing=amount)


def smoothing(amount):
    return lambda logits, labels: smoothed(logits, labels, amount)


def darken(pixels):
    return pixels / 2


def blank(pixels):
    return torch.zeros_like(pixels)


def stack(first, activation, num_classes):
    return nn.Sequential(first, activation(), nn.Flatten(), nn.Linear(64, num_classes))


def fixed_model(num_classes):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(1, 4, 8, 8), nn.Flatten(), nn.Linear(64, num_classes))
