"""Writes the files that pin a release: run it with that release installed, and never again for the same folder.

python tests/pinned/write.py tests/pinned/format1
"""

import os
import shutil
import sys
from pathlib import Path
from unittest import mock

import pandas as pd
import torch
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import TensorDataset

from calib_lightning import audit, load
from calib_lightning.__main__ import main
from calib_lightning.posteriors import SwagMoments

TESTS = ["data.limit_test=30", "corruption=none", "attack=none", "report.resamples=20"]
SMALL = [*TESTS, "data.limit_train=200", "data.batch_size=16", "data.holdout=0.1", "trainer.max_epochs=4"]
SMALL += ["trainer.precision=32-true", "trainer.accelerator=cpu", "model.widths=[4]", "optimizer.lr=0.2"]
SWAGBM = [*SMALL, "method.batch_size=[2,4]", "method.members=2", "method.batchnorm_images=32", "method.rank=3"]
SWAGBM += ["method.predictors=[sgd,swa,swagbm]", "corruption=fog", "corruption.severities=3", "attack=quick"]
PLAIN = [*SMALL, "method.calibrators=[]"]
RUNS = {
    "finished": SWAGBM,
    "adam": [*SMALL, "method=adam", "optimizer.lr=0.01", "method.calibrators=[vector,dirichlet]"],
    "ensemble": [*PLAIN, "method=ensemble", "method.members=2"],
    "laplace": [*PLAIN, "method=laplace", "method.members=2", "method.prior_precision=100"],
    "mc_dropout": [*PLAIN, "method=mc_dropout", "method.members=2"],
    "evidential": [*PLAIN, "method=evidential"],
    "binary_evidential": [*PLAIN, "method=binary_evidential"],
}
BUNDLES = {
    "swag_diag": [*PLAIN, "method=swag_diag", "method.members=2", "method.batchnorm_images=32"],
    "laplace": [*RUNS["laplace"], "method.layers=all"],
    "binary_evidential": [*RUNS["binary_evidential"], "method.separate=true", "method.evidence=softplus"],
    "sgd": [
        *(each for each in PLAIN if not each.startswith("model.")),
        *("method=sgd", "model=custom", "model._target_=spies.smooth"),
    ],
}


def pixels():
    return (torch.arange(3 * 1024) * 7 % 253 / 252).view(3, 1, 32, 32)


def calib(*arguments):
    with mock.patch.object(sys, "argv", ["calib", *arguments]):
        main()


def write_stopped():
    """It dies after the first of two epochs of collection, with a batch mean unfinished."""
    save = torch.save

    def dying_save(content, file):
        if "collection" in file.name and content["epoch"] == 3:
            raise SystemExit
        save(content, file)

    every_epoch = mock.patch("calib_lightning.training.checkpointing._WORK_PER_SAVE", 0)
    with every_epoch, mock.patch("torch.save", dying_save):
        try:
            calib(*SWAGBM, "out=runs/stopped")
        except SystemExit:
            return


def write_moments():
    torch.manual_seed(0)
    model = nn.Linear(3, 2)
    moments = SwagMoments(model, rank=3, batch_size=2)
    for _ in range(9):
        nn.init.normal_(model.weight), nn.init.normal_(model.bias)
        moments.update()
    torch.save(moments.state_dict(), "moments.pt")
    draws = {f"draw/{name}": value for name, value in moments.sample(0.5, 7).items()}
    nn.init.ones_(model.weight), nn.init.ones_(model.bias)
    moments.update()
    return draws | {f"next_draw/{name}": value for name, value in moments.sample(0.5, 7).items()}


def write():
    for name, settings in RUNS.items():
        calib(*settings, f"out=runs/{name}")
    write_stopped()
    for name, settings in BUNDLES.items():
        calib(*settings, f"out=scratch/{name}")
        calib("task=export", f"bundle=scratch/{name}/bundles/{name}", f"out=bundles/{name}")
    calib("task=ensemble", "runs=[runs/finished,runs/evidential]", "members=2", *TESTS, "out=scratch/selected")
    calib("task=export", "bundle=scratch/selected/bundles/ensemble+temperature", "out=bundles/selected")
    data = TensorDataset(pixels().repeat(10, 1, 1, 1), torch.arange(30) % 10)
    audit(load("runs/adam/bundles/adam"), data, "runs/audit", corruption="none", attack="none", calibration=0.4)

    answers = write_moments()
    for bundle in (path.parent for path in Path().rglob("bundle.json") if "scratch" not in path.parts):
        prediction = load(bundle, trust_code=True).predict(pixels())
        outputs = {"log_probs": prediction.log_probs, **prediction.uncertainties}
        answers |= {f"{bundle.as_posix()}/{name}": value.contiguous() for name, value in outputs.items()}
    save_file(answers, "answers.safetensors")

    for name, settings in RUNS.items():
        calib(*settings, "task=train", f"out=scratch/names/{name}", "-m")
    names = {path.parent.parent.name: path.parent.name for path in Path().glob("scratch/names/*/*/config.yaml")}
    pd.Series(names, name="folder").sort_index().to_csv("default_folders.csv", index_label="run")

    for folder in (Path("scratch"), *Path().glob("runs/*/figures"), *Path().glob("runs/*/logs")):
        shutil.rmtree(folder)
    for file in (*Path().glob("runs/*/report.html"), *Path().glob("runs/*/.lock")):
        file.unlink()


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).absolute().parents[1]))
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    write()
