"""Writes the files that pin commit 79c4753: run it with that release installed, and never again for the same folder.

python tests/pinned/write_format2.py tests/pinned/format2

The runs lean on that release's defaults, so that a later change of default has something to keep its meaning for.
"""

import os
import shutil
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

from calib_lightning import load
from calib_lightning.__main__ import main

TESTS = [
    "corruption=none",
    "attack=none",
    "report.resamples=20",
    "trainer.precision=32-true",
    "trainer.accelerator=cpu",
]
DIGITS = [*TESTS, "data.limit_train=200", "data.limit_test=30", "data.batch_size=16", "model.widths=[4]"]
TABLE = [*TESTS, "data=csv", "data.root=labels.csv", "trainer.max_epochs=4"]
AUGMIX = [*DIGITS, "trainer.max_epochs=4", "training.augmix=true", "method=swag", "method.members=2"]
RUNS = {
    "probe": ["+experiment=probe", *TABLE, "model.name=dinov2", "abstention.risk=0.3", "data.slice_columns=[camera]"],
    "finetuned": [*TABLE, "model=transformers", "model.name=dinov2", "method=sgd", "method.calibrators=[]"],
    "folder": [*TESTS, "data=folder", "data.root=images", "data.image_size=8", "model.widths=[4]", "method=sgd"],
    "augmix": AUGMIX,
    "binary_evidential": [*DIGITS, "trainer.max_epochs=2", "method=binary_evidential", "method.calibrators=[]"],
}
STOPPED = {"probe": "baseline", "augmix": "collection"}  # The stage that each dies in, before its last epoch is saved.
SCORE = ["task=score", "file=predictions.csv", "score.calibration=0.5", "abstention.risk=0.3", "report.resamples=20"]


def calib(*arguments):
    with mock.patch.object(sys, "argv", ["calib", *arguments]):
        main()


def pixels(bundle):
    shape = bundle.preprocessing.shape
    return (torch.arange(3 * np.prod(shape)) * 7 % 253 / 252).view(3, *shape)


def write_inputs():
    """Wide images whose tint tells their class, three to a patient. The last six are copies of the first."""
    generator, rows = np.random.default_rng(0), []
    for row in range(120):
        label, source = row // 3 % 2, row % 114
        tint = np.array([110 + 40 * label, 130, 150 - 40 * label])
        image = np.random.default_rng(source).normal(tint, 25, (2, 3, 3)).clip(0, 255).astype(np.uint8)
        path = Path("images", ["cat", "dog"][label], f"{row}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).resize((12, 8), Image.Resampling.NEAREST).save(path)
        rows.append([path.as_posix(), path.parent.name, f"p{row // 3}", ["old", "new"][row % 2]])
    table = pd.DataFrame(rows, columns=["path", "label", "patient", "camera"])
    table.to_csv("labels.csv", index=False)
    is_dog = (table["label"] == "dog").to_numpy()
    chance = (1 / (1 + np.exp(generator.normal(3 - 6 * is_dog, 2)))).round(4)
    table[["label", "patient"]].assign(cat=(1 - chance).round(4), dog=chance).to_csv("predictions.csv", index=False)

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    transformers.Dinov2Model(transformers.Dinov2Config(**sizes, initializer_range=0.3)).save_pretrained("dinov2")
    transformers.BitImageProcessor(size={"shortest_edge": 8}, crop_size=8).save_pretrained("dinov2")


def write_stopped(name, stage):
    save = torch.save

    def dying_save(content, file):
        if stage in file.name and content["epoch"] == 3:
            raise SystemExit
        save(content, file)

    with mock.patch("calib_lightning.training.checkpointing._WORK_PER_SAVE", 0), mock.patch("torch.save", dying_save):
        try:
            calib(*RUNS[name], f"out=runs/stopped_{name}")
        except SystemExit:
            return


def write():
    write_inputs()
    for name, settings in RUNS.items():
        calib(*settings, "report.figures=false", f"out=runs/{name}")
        calib(*settings, "task=train", f"out=scratch/{name}", "-m")
    names = {path.parent.parent.name: path.parent.name for path in Path().glob("scratch/*/*/config.yaml")}
    pd.Series(names, name="folder").sort_index().to_csv("default_folders.csv", index_label="run")
    for name, stage in STOPPED.items():
        write_stopped(name, stage)
    calib(*SCORE, "report.figures=false", "out=runs/score")
    calib("task=export", "bundle=runs/probe/bundles/sgd", "out=bundles/probe")
    calib("task=export", "bundle=runs/folder/bundles/sgd+temperature", "threshold=0.3", "out=folder.onnx")

    answers = {}
    for folder in (path.parent for path in Path().rglob("bundle.json")):
        bundle = load(folder)
        prediction = bundle.predict(pixels(bundle))
        outputs = {"log_probs": prediction.log_probs, **prediction.uncertainties}
        answers |= {f"{folder.as_posix()}/{name}": value.contiguous() for name, value in outputs.items()}
    save_file(answers, "answers.safetensors")

    for folder in (Path("scratch"), *Path().glob("runs/*/logs")):
        shutil.rmtree(folder)
    for file in (*Path().glob("runs/*/report.html"), *Path().glob("runs/*/.lock")):
        file.unlink()
    for file in (path for path in Path("runs").rglob("*") if path.suffix in (".yaml", ".json", ".csv")):
        file.write_text(file.read_text().replace(f"{Path.cwd()}/", ""))  # So that they open wherever they are copied.


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    write()
