"""A model and a callback that tell a test what happened in other processes."""

import json
import multiprocessing
import os
import time
from pathlib import Path

from pytorch_lightning import Callback
from torch import nn

from calib_lightning.callbacks import SWAG
from calib_lightning.models.convnets import small_cnn
from calib_lightning.report.figures import Gallery

MODEL = ["model=custom", "model._target_=spies.smooth"]

if multiprocessing.parent_process():  # A worker draws no figure either.
    Gallery.draw = lambda *_: []


def with_batchnorm(num_classes, in_channels):
    return small_cnn(num_classes, in_channels, [6, 12])


def smooth(num_classes, in_channels):
    """With no BatchNorm, dropout or kink, its steps do not depend on how a batch is split."""
    return nn.Sequential(nn.Conv2d(in_channels, 4, 8, 8), nn.Tanh(), nn.Flatten(), nn.Linear(64, num_classes))


class Witness(Callback):
    """Leaves a note of each stage that a process trains. It can take its time, or fail."""

    def __init__(self, folder, seed=0, seconds=0, fail_with_seed=None):
        self.folder, self.seed, self.seconds, self.fails = Path(folder), seed, seconds, seed == fail_with_seed

    def on_train_start(self, trainer, module):
        self.began = time.time()
        time.sleep(self.seconds)
        if self.fails and not (self.folder / "mended").exists():
            raise RuntimeError("a <planted> fault")

    def on_train_end(self, trainer, module):
        note = {"pid": os.getpid(), "rank": trainer.global_rank, "seed": self.seed, "stage": trainer.logger.name}
        note |= {"gpu": os.environ.get("CUDA_VISIBLE_DEVICES"), "began": self.began, "ended": time.time()}
        note["moments"] = sum(each._moments is not None for each in trainer.callbacks if isinstance(each, SWAG))
        self.folder.mkdir(exist_ok=True)
        (self.folder / f"{os.getpid()}-{self.began}.json").write_text(json.dumps(note))


def witness(folder, **options):
    values = {"_target_": "spies.Witness", "folder": f"'{folder}'", "seed": "${seed}", **options}
    return [f"+trainer.callbacks.{key}={value}" for key, value in values.items()]


def notes(folder):
    return [json.loads(path.read_text()) for path in folder.glob("*.json")]
