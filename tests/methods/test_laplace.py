import math
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import TINY, command_line, metadata, start, status_of, stored
from torch import nn

from calib_lightning.methods import laplace
from calib_lightning.methods.laplace import PLAIN_MODEL_PRECISION, search_prior_precision
from calib_lightning.posteriors import KroneckerGaussian, fit_curvature
from calib_lightning.runs import RunFolder

LAPLACE = [*TINY, "method=laplace", "method.calibrators=[]", "trainer.max_epochs=8", "out=run"]


def test_draws_have_the_covariance_of_the_dense_gauss_newton_matrix():
    """The factorisation is exact where every input gives the same probabilities, as under a zero weight matrix."""
    torch.manual_seed(0)
    network, inputs = nn.Sequential(nn.Linear(2, 3)), torch.randn(12, 2) @ torch.tensor([[1.0, 0.8], [0, 0.5]])
    nn.init.zeros_(network[0].weight)
    labels, probs = torch.arange(12) % 3, network[0].bias.detach().double().softmax(0)
    factors = fit_curvature(network, ["0"], list(zip(inputs.split(5), labels.split(5), strict=True)), 12, 3)
    posterior = KroneckerGaussian({name: p.detach() for name, p in network.named_parameters()}, **factors)
    draws = [posterior.sample(0.7, seed) for seed in range(10_000)]

    at_outputs = probs.diag() - probs.outer(probs)
    dense = {"0.weight": sum(torch.kron(at_outputs, x.outer(x)) for x in inputs.double()), "0.bias": 12 * at_outputs}
    for name, curvature in dense.items():
        steps = torch.stack([draw[name] - posterior.mean[name] for draw in draws]).flatten(1).double()
        expected = (curvature + 0.7 * torch.eye(len(curvature))).inverse()
        torch.testing.assert_close(steps.T @ steps / len(steps), expected, atol=0.04, rtol=0)


@pytest.mark.parametrize(("best", "found"), [(100, 100), (5.6, 10**0.75), (0.0101, 0.01)])
def test_the_search_finds_the_best_prior(best, found):
    assert search_prior_precision(lambda value: 1 + math.log10(value / best) ** 2 / 100, 2) == pytest.approx(found)


def test_a_prior_that_helps_nothing_gives_the_plain_model():
    assert search_prior_precision(lambda value: 1 + 1 / value if value > 1 else math.nan, 1) == PLAIN_MODEL_PRECISION


@pytest.mark.slow
@pytest.mark.parametrize("layers", ["last", "all"])
def test_priors_from_firm_to_absent(calib, tmp_path, layers):
    def warnings(precision):
        calib(*LAPLACE, f"method.layers={layers}", f"method.prior_precision={precision}", "method.members=5")
        return " ".join(RunFolder(tmp_path / "run").records.predictors()[-1].warnings)

    assert not warnings(1e12)
    np.testing.assert_allclose(*(stored(tmp_path / "run", name).log_probs for name in ("laplace", "sgd")), atol=1e-3)
    assert "worse than the plain model's" in warnings(0.01)
    warnings("auto")
    nll = {name: each["validation_nll"] for name, each in metadata(tmp_path / "run").items()}
    assert nll["laplace"] <= nll["sgd"] + 1e-5


def unable_to_fit(*arguments):
    del laplace.fit_curvature
    command_line(*arguments)


@pytest.mark.slow
def test_a_new_process_draws_the_same_members_without_fitting(calib, tmp_path):
    calib(*LAPLACE, "method.prior_precision=30")
    before = stored(tmp_path / "run", "laplace").log_probs
    next(tmp_path.glob("run/records/laplace-*/clean.safetensors")).unlink()
    assert status_of(start(unable_to_fit, "task=evaluate", "run=run")) == 0
    np.testing.assert_allclose(np.exp(stored(tmp_path / "run", "laplace").log_probs), np.exp(before), atol=1e-6)


def test_a_linear_head_needs_no_library(calib, refusal, monkeypatch):
    study = [*TINY, "trainer.max_epochs=1", "method=laplace", "method.members=2", "method.prior_precision=50"]
    calib(*study, "out=with")
    monkeypatch.setitem(sys.modules, "laplace", None)
    calib(*study, "out=without")
    ours, theirs = (torch.load(next(Path(each).glob("checkpoints/fitted/curvature*"))) for each in ("without", "with"))
    for name, factors in theirs["eigenvalues"].items():
        products = (torch.outer(*each) if len(each) == 2 else each[0] for each in (ours["eigenvalues"][name], factors))
        torch.testing.assert_close(*products, atol=1e-2, rtol=1e-3)
    assert "pip install laplace-torch" in refusal(*study, "method.layers=all", "out=all")
