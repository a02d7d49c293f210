"""Training for several labels, as docs/score.md shows it: a sweep over their columns."""

import json
from pathlib import Path

import pandas as pd
import pytest
import torch
import transformers
from helpers import write_table

from calib_lightning.models import FrozenBackbone
from calib_lightning.tasks import dispatch


@pytest.mark.slow
def test_a_sweep_over_label_columns_takes_each_image_through_the_backbone_once(calib, monkeypatch):
    rows = write_table(Path(), 60)
    classes = rows.pop("label")
    rows["cat"] = (classes == "cat").astype(int)
    rows["no_dog"] = (classes != "dog").astype(int)
    rows.to_csv("labels.csv", index=False)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16, "patch_size": 4}
    transformers.Dinov2Model(transformers.Dinov2Config(**sizes, initializer_range=0.3)).save_pretrained("backbone")
    transformers.ViTImageProcessor(size=16).save_pretrained("backbone")

    photographs_by_job = []
    forward = FrozenBackbone.forward

    def counting(backbone, pixels):
        """Count the images of files, which are 8-bit. Those that test a model are not."""
        levels = 255 * pixels.detach().flatten(1)
        photographs_by_job[-1] += int(((levels - levels.round()).abs().amax(1) < 1e-3).sum())
        return forward(backbone, pixels)

    def in_this_process(task, command, *_):
        photographs_by_job.append(0)
        return task.run(command)

    monkeypatch.setattr(FrozenBackbone, "forward", counting)
    monkeypatch.setattr(dispatch, "run_workers", in_this_process)
    probe = "+experiment=screening", f"model.name={Path('backbone').absolute()}", "data.folds=2", "trainer.max_epochs=2"
    labels = "data=csv", "data.root=labels.csv", "data.label_column=cat,no_dog", "decision.positive=1"
    quick = "corruption=none", "attack=none", "report.resamples=0", "trainer.accelerator=cpu"
    calib("-m", *probe, *labels, *quick, "out=runs")
    assert photographs_by_job == [60, 0]

    decisions = [json.loads(path.read_text())["decision"] for path in Path("runs").glob("*/summary.json")]
    assert sorted(decision["prevalence"] for decision in decisions) == pytest.approx([21 / 60, 39 / 60])
    calib("task=report", "runs=runs", "report.resamples=0")
    titles = pd.read_csv("runs/comparison.csv")["data"].unique()
    assert [title.split("labelled by ")[1] for title in titles] == ["'cat'", "'no_dog'"]
