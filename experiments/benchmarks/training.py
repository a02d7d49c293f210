"""An epoch of VGG16-BN on CIFAR-10 in batches of 128: against plain Lightning, and with SWAGBM collecting.

On a GPU an epoch is 50,000 images, tiled from those at hand. On a CPU it is 10 steps. A time is the median over epochs,
without the first, which also starts workers and captures graphs. Neither side validates or saves within it.
SWAGBM collects in every second epoch of one fit, so that a machine's drift falls on both halves.
"""

import statistics
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from harness import DEVICE, PEER_WORKERS, PRECISIONS, job_for, now, start
from PIL import Image
from pytorch_lightning import Callback, LightningModule, Trainer
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from calib_lightning.callbacks import SWAGBM
from calib_lightning.data import Images
from calib_lightning.methods.baseline import baseline_stage
from calib_lightning.models.convnets import vgg16
from calib_lightning.training import Job

BATCH, IMAGES, EPOCHS = 128, 50_000 if DEVICE.type == "cuda" else 1280, 4


class Clock(Callback):
    def __init__(self):
        self.epochs = []

    def on_train_epoch_start(self, *_):
        self.began = now()

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if batch_idx + 1 == trainer.num_training_batches:
            self.epochs.append(now() - self.began)


class EverySecondEpoch(SWAGBM):
    def on_train_batch_end(self, trainer, *arguments):
        if trainer.current_epoch % 2 == 0:
            super().on_train_batch_end(trainer, *arguments)


class Pictures(Dataset):
    """As torchvision's CIFAR10 serves them."""

    def __init__(self, images: Images):
        self.pixels, self.labels = images.resident.permute(0, 2, 3, 1).contiguous().cpu().numpy(), images.labels
        moves = transforms.RandomCrop(32, 4, padding_mode="reflect"), transforms.RandomHorizontalFlip()
        self.transform = transforms.Compose([*moves, transforms.ToTensor(), transforms.Normalize(0.5, 0.25)])

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.transform(Image.fromarray(self.pixels[index])), self.labels[index]


class Plain(LightningModule):
    def __init__(self):
        super().__init__()
        self.model = vgg16(10, 3, batch_norm=True, dropout=0.5)

    def training_step(self, batch, _):
        return torch.nn.functional.cross_entropy(self.model(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01, 0.9, weight_decay=5e-4)


def tiled(folder: str, *overrides: str) -> Job:
    settings = "model=vgg16bn", "optimizer.lr=0.01", f"data.batch_size={BATCH}", "+trainer.enable_progress_bar=false"
    _, job = job_for(Path(folder), *settings, "+trainer.limit_val_batches=0", *overrides)
    images = replace(job.splits.train, rows=np.resize(job.splits.train.rows, IMAGES))
    return replace(job, splits=replace(job.splits, train=images))


def plain_lightning(data: list[str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        pictures, clock, workers = Pictures(tiled(folder, *data).splits.train), Clock(), PEER_WORKERS
    options = {"num_workers": workers, "persistent_workers": workers > 0, "pin_memory": DEVICE.type == "cuda"}
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = Trainer(devices=1, max_epochs=EPOCHS, callbacks=clock, **quiet)
    trainer.fit(Plain(), DataLoader(pictures, BATCH, shuffle=True, drop_last=True, **options))
    return statistics.median(clock.epochs[1:])


def ours(*overrides: str) -> tuple[float, float, float]:
    """Seconds for the first epoch, for one without SWAGBM and for one with it."""
    with tempfile.TemporaryDirectory() as folder:
        job, clock = tiled(folder, *overrides, f"trainer.max_epochs={2 * EPOCHS - 1}"), Clock()
        job.train(baseline_stage(job), lambda: [EverySecondEpoch(start=0), clock])
    return clock.epochs[0], statistics.median(clock.epochs[1::2]), statistics.median(clock.epochs[2::2])


def main() -> None:
    data = start(__doc__)
    plain = plain_lightning(data)
    print(f"Plain Lightning, float32: {plain:.3f} s")
    variants = [[f"trainer.precision={precision}"] for precision in PRECISIONS]
    if DEVICE.type == "cuda":
        variants += [["speed.graphs=false"], ["speed.compile=true"]]
    for variant in variants:
        first, alone, collecting = ours(*data, *variant)
        print(
            f"{' '.join(variant)}: {alone:.3f} s, {plain / alone:.2f}× (the first epoch {first:.1f} s); "
            f"with SWAGBM {collecting:.3f} s, {collecting / alone - 1:+.1%}",
            flush=True,
        )


if __name__ == "__main__":
    main()
