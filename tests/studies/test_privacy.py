"""No image, file name or path leaves the machine unasked, and a folder that someone sent runs no code."""

import json
import shutil
import zipfile
from pathlib import Path

import pytest
import torch
import wandb
from helpers import TINY, write_table
from torch import nn
from torch.utils.data import TensorDataset

from calib_lightning import audit, evaluate
from calib_lightning.base import shorten_paths

STUDY = [*TINY, "method=sgd", "trainer.max_epochs=1", "report.resamples=0"]


@pytest.mark.parametrize(
    ("text", "short"),
    [
        ("root: /home/jo/My Scans/labels.csv", "root: …/labels.csv"),
        (r"such as 'C:\Users\jo\a.png', and x=/data/b", "such as '…/a.png', and x=…/b"),
        *((each, each) for each in ("8/255", "accuracy / NLL / ECE", "https://a.org/b/c", "images/cat/1.png")),
    ],
)
def test_only_absolute_paths_are_shortened(text, short):
    assert shorten_paths(text) == short


@pytest.mark.slow
@pytest.mark.parametrize("asked", [False, True])
def test_what_goes_to_wandb_into_pages_and_into_shipped_files(calib, tmp_path, asked):
    rows = write_table(tmp_path / "secret_folder", 90, noise=200)
    (tmp_path / "secret_folder/images").rename(tmp_path / "secret_folder/secret_names")
    rows.assign(path=rows.path.str.replace("images", "secret_names")).to_csv("secret_folder/labels.csv", index=False)
    data = "data=csv", f"data.root={tmp_path}/secret_folder/labels.csv", "corruption=fog", "corruption.severities=1"
    try:
        calib(*STUDY, *data, "logger=wandb", f"logger.images={asked}", "report.formats=png", "out=run", figures=True)
    finally:
        wandb.teardown()
    (synced,) = Path("run/logs/wandb").glob("offline-run-*")
    files = [path for path in (*synced.glob("*.wandb"), *synced.glob("files/**/*")) if path.is_file()]
    sent = b"".join(path.read_bytes() for path in files)
    assert (b"secret_names" in sent) == asked == any(path.name.startswith("examples_") for path in files)
    assert b"secret_folder" not in sent and any(path.name.startswith("verdict") for path in files)
    assert not any(path.name == "wandb-metadata.json" for path in files)
    if asked:
        return

    calib("task=export", "bundle=run/bundles/sgd", "out=model.pt2")
    calib("task=export", "bundle=run/bundles/sgd", "out=alone")
    calib("task=monitor", "bundle=alone", f"input={tmp_path}/secret_folder", "out=watch")
    with zipfile.ZipFile("model.pt2") as archive:
        shipped = b"".join(map(archive.read, archive.namelist()))
    assert b'File \\"' not in shipped and str(Path(__file__).parents[2]).encode() not in shipped
    for path in (Path("run/report.html"), Path("watch/report.html"), *Path("alone").iterdir()):
        assert str(tmp_path).encode() not in path.read_bytes(), path


@pytest.mark.parametrize("images", [False, True])
def test_python_can_leave_the_images_out(no_figures, images):
    torch.manual_seed(0)
    data, model = (
        TensorDataset(torch.rand(30, 1, 8, 8), torch.arange(30) % 2),
        nn.Sequential(nn.Flatten(), nn.Linear(64, 2)),
    )
    evaluate(model, data, resamples=0, out="evaluated", images=images)
    audit(model, data, "audited", corruption="none", attack="none", images=images)
    assert {"data:image/jpeg" in Path(each, "report.html").read_text() for each in ("evaluated", "audited")} == {images}


@pytest.mark.slow
def test_a_folder_from_someone_else_runs_no_code_unasked(calib, refusal, monkeypatch, tmp_path):
    own = [each for each in STUDY if "widths" not in each] + ["model=custom", "model._target_=test_privacy.linear"]
    for seed in (0, 1):
        calib(*own, f"seed={seed}", f"out=sent/{seed}")
    calib(*STUDY, "out=mine")
    calib("task=evaluate", "run=sent/0")
    calib("task=study", "run=sent/0", "trainer.accelerator=cpu")

    config = Path(shutil.copytree("sent/0", "altered"), "config.yaml")
    config.write_text(config.read_text().replace("test_privacy.linear", "test_privacy.linear\n  width: 1"))
    assert "trust_code=true" in refusal("task=evaluate", "run=altered")

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
    CALLS.clear()
    transfer = "run=mine", "attack=fgsm", "attack.threats=transfer", "attack.transfer_from=sent/0"
    for command in (
        ["task=evaluate", "run=sent/0"],
        ["task=ensemble", "runs=sent", "members=2"],
        ["task=evaluate", *transfer],
    ):
        assert "test_privacy.linear" in (line := refusal(*command)) and "trust_code=true" in line
    calib("task=report", "runs=sent/0", "report.resamples=0")
    assert not CALLS
    calib("task=evaluate", "run=sent/0", "trust_code=true")
    calib("task=evaluate", "run=sent/0")
    assert CALLS and json.loads(Path("sent/0/summary.json").read_text())["advice"]


CALLS = []


def linear(num_classes):
    CALLS.append(num_classes)
    return nn.Sequential(nn.Flatten(), nn.Linear(32 * 32, num_classes))
