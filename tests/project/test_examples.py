"""Each file of examples/ runs as its first lines say, and does what its paper does."""

import copy
import runpy
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import pytorch_lightning as pl
import torch
from helpers import TINY, metadata, results, stored
from torch import nn
from torch.func import functional_call, grad
from torch.nn import functional
from torch.utils.data import DataLoader

from calib_lightning import load
from calib_lightning.runs import RunFolder
from examples.batch_ensemble import RankOne
from examples.sam import SAM

EXAMPLES = Path(__file__).parents[2] / "examples"


def command(name):
    return shlex.split((EXAMPLES / name).read_text().splitlines()[2])[1:]


def test_each_is_short():
    lengths = [len(path.read_text().splitlines()) for path in EXAMPLES.glob("*.py")]
    assert len(lengths) == 6 and max(lengths) < 80


def test_sam(calib, tmp_path):
    calib(*TINY, *command("sam.py"), "out=run")
    assert results(tmp_path / "run").set_index("predictor").accuracy["sam"] > 0.2
    assert all(row["sharpness"] > 0 for row in RunFolder(tmp_path / "run").records.read("training")["baseline"])


def test_a_step_of_sam_is_the_papers():
    class WithSgd(SAM):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    torch.manual_seed(0)
    network, batch = (
        nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3)),
        (torch.randn(6, 4), torch.arange(6) % 3),
    )
    exact = copy.deepcopy(network).double()
    weights = {name: weight.detach() for name, weight in exact.named_parameters()}
    gradient = grad(lambda at: functional.cross_entropy(functional_call(exact, at, batch[0].double()), batch[1]))
    first = gradient(weights)
    norm = torch.cat([each.flatten() for each in first.values()]).norm()
    second = gradient({name: weight + 0.5 * first[name] / norm for name, weight in weights.items()})

    trainer = pl.Trainer(max_epochs=1, accelerator="cpu", logger=False, enable_checkpointing=False, limit_val_batches=0)
    trainer.fit(WithSgd(network, rho=0.5), DataLoader([batch], batch_size=None))
    expected = {name: (weight - 0.1 * second[name]).float() for name, weight in weights.items()}
    torch.testing.assert_close(dict(network.state_dict()), expected, atol=1e-6, rtol=0)


def test_batch_ensemble(calib, tmp_path):
    tests = "attack=quick", "attack.limit=10", "attack.threats=[white_box,one_member]", "method.calibrators=[]"
    calib(*TINY, *command("batch_ensemble.py"), "trainer.max_epochs=2", *tests, "out=run")
    run = tmp_path / "run"
    assert metadata(run)["batchensemble"]["members"] == RunFolder(run).records.predictors()[0].passes == 4
    assert stored(run, "batchensemble").uncertainties["mutual_information"].min() > 0
    assert {"white_box", "one_member"} < set(results(run).threat)
    predictor, pixels = load(run / "bundles/batchensemble", trust_code=True), torch.rand(3, 1, 32, 32)
    members = predictor.members[0].backbone.member_logits(pixels).softmax(-1)
    torch.testing.assert_close(predictor(pixels).exp(), members.mean(0))


def test_a_member_of_batch_ensemble_has_the_papers_weight():
    layer, features = RankOne(nn.Conv2d(3, 5, 3, bias=False), 2), torch.rand(4, 3, 6, 6)
    for r, s, found in zip(layer.r, layer.s, layer(features.repeat(2, 1, 1, 1)).split(4), strict=True):
        torch.testing.assert_close(found, functional.conv2d(features, layer.layer.weight * s.outer(r)[..., None, None]))


def test_two_models(no_figures):
    names = runpy.run_path(EXAMPLES / "evaluate_two_models.py")
    table = names["results"].table.set_index(["predictor", "shift", "attack", "epsilon"])
    for name, model in names["models"].items():
        dimmed = model(names["dead_rows"](names["pixels"][1300:]))
        expected = functional.cross_entropy(dimmed, names["labels"][1300:]).item()
        assert table.nll[name, "dead rows", "none", 0] == pytest.approx(expected, rel=1e-5)
        assert (np.diff(table.accuracy.sort_index()[name, "clean"].sort_index(level="epsilon")) < -0.05).all()
    assert "energy" in set(pd.read_csv("outputs/two_models/selective.csv").score)
