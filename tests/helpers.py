"""Small settings and files that several test modules use."""

import io
import json
import multiprocessing
import os
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from matplotlib.figure import Figure
from PIL import Image

from calib_lightning.base import check_settings
from calib_lightning.cli import main
from calib_lightning.report.figures import Gallery
from calib_lightning.runs import CLEAN, PredictorInfo, RunFolder
from calib_lightning.studies.assembly import assemble_job, prepare_trainers_and_splits
from calib_lightning.studies.settings import Request
from calib_lightning.tasks.composing import compose_command
from calib_lightning.tasks.workers import IMPORTED_ON_DEMAND

CONF = Path(__file__).parents[1] / "conf"

# A study of a second or two: 150 training images, 9 steps an epoch.
TRAINING = ["data.limit_train=200", "data.limit_test=60", "data.batch_size=16", "trainer.max_epochs=4"]
TRAINING += ["corruption=none", "attack=none", "trainer.accelerator=cpu", "trainer.precision=32-true"]
TINY = [*TRAINING, "model.widths=[6,12]", "report.resamples=20"]
SWAGBM = [*TINY, "method.batch_size=4", "method.members=3", "method.batchnorm_images=48"]


def skip_figures(patch, figures=False):
    """Figures are most of a small study's time. Those that are only "built" are saved as empty files."""
    if not figures:
        patch.setattr(Gallery, "draw", lambda *_: [])
    elif figures == "built":
        patch.setattr(Figure, "savefig", lambda *_, **__: None)


def info(name, digest="", **fields):
    """Of one of our own predictors, by its name."""
    return PredictorInfo.from_stored({"name": name, "digest": digest, **fields})


@cache
def _composed(overrides):
    return compose_command(overrides)


def request(*overrides):
    return check_settings(Request, _composed(overrides).complete_values() | {"command": _composed(overrides)})


def start(function, *arguments, **environment):
    """Calls the function in a new process, which has its imports done. A variable that is None is unset there."""
    multiprocessing.set_forkserver_preload(["calib_lightning.studies.steps", *IMPORTED_ON_DEMAND])
    given = {name: value for name, value in (os.environ | environment).items() if value is not None}
    process = multiprocessing.get_context("forkserver").Process(target=_call, args=(function, arguments, given))
    process.start()
    return process


def status_of(process):
    process.join(300)
    return process.exitcode


def in_a_new_process(*arguments, **environment):
    """Runs the command line in a process that can be killed, and returns its status."""
    return status_of(start(command_line, *arguments, **environment))


def _call(function, arguments, environment):
    os.environ.clear()
    os.environ.update(environment)
    function(*arguments)


def command_line(*arguments):
    skip_figures(pytest.MonkeyPatch())
    sys.argv = ["calib", *arguments]
    main()


def job_in(folder, *overrides):
    """The method and the job of a command, for tests that need the predictors themselves."""
    settings = request(*overrides)
    return settings.method, assemble_job(settings, RunFolder(folder), *prepare_trainers_and_splits(settings))


def stored(folder, name, condition=CLEAN):
    records = RunFolder(folder).records
    return records.load(next(each for each in records.predictors() if each.name == name), condition)


def metadata(folder):
    return {predictor.name: predictor.metadata for predictor in RunFolder(folder).records.predictors()}


def results(folder):
    return pd.read_csv(folder / "results.csv")


def checkpoint(folder, stage):
    return torch.load(folder / "checkpoints" / f"{stage}.ckpt", weights_only=True)


def random_images(count, classes, shape=(3, 32, 32), seed=0):
    """Pixels uint8 [N, C, H, W], and labels that go round the classes."""
    pixels = np.random.default_rng(seed).integers(256, size=(count, *shape), dtype=np.uint8)
    return pixels, np.arange(count) % classes


def to_pil(image):
    return Image.fromarray(image[0] if len(image) == 1 else image.transpose(1, 2, 0))


def write_folders(root, pixels, labels, names=None):
    for row, (image, label) in enumerate(zip(pixels, labels, strict=True)):
        folder = root / (names[label] if names else f"class{label:03}")
        folder.mkdir(parents=True, exist_ok=True)
        to_pil(image).save(folder / f"{row:04}.png")


def write_parquet(path, pixels, labels, names=None, label_column="label", **columns):
    def encoded(image):
        file = io.BytesIO()
        to_pil(image).save(file, "PNG")
        return {"bytes": file.getvalue(), "path": "x.png"}

    table = pa.table({"img": [encoded(image) for image in pixels], label_column: labels, **columns})
    if names:
        features = {label_column: {"names": names, "_type": "ClassLabel"}}
        table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path)


CLASSES = ["cat", "dog", "sea lion"]


def write_table(folder, count=150, seed=0, classes=CLASSES, noise=60, size=16):
    """Images whose colour tells their class, three to a patient, and labels.csv. Returns its rows."""
    generator = np.random.default_rng(seed)
    labels = (np.arange(count) // 3) % len(classes)
    colours = 90 + 60 * np.eye(4, 3)[labels] + generator.normal(0, noise / 3, (count, 3))
    pixels = (colours[..., None, None] + generator.normal(0, noise, (count, 3, size, size))).clip(0, 255)
    (folder / "images").mkdir(parents=True)
    for row, image in enumerate(pixels.astype(np.uint8)):
        to_pil(image).save(folder / f"images/{row:04}.png")
    rows = pd.DataFrame({"path": [f"images/{row:04}.png" for row in range(count)], "label": np.array(classes)[labels]})
    rows["patient"] = [f"p{seed}-{row // 3}" for row in range(count)]
    rows["camera"] = np.array(["old", "new"])[np.arange(count) % 2]
    rows.to_csv(folder / "labels.csv", index=False)
    return rows
