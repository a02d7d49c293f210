"""`evaluate`, `calibrate`, `Predictor`, the metrics on arrays and `check_predictor`."""

import copy
import math
import random
from pathlib import Path

import foolbox
import numpy as np
import pandas as pd
import pytest
import torch
from helpers import skip_figures
from scipy import optimize, special
from sklearn import metrics as sklearn
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from calib_lightning import Predictor, calibrate, evaluate, metrics
from calib_lightning.corruptions import corrupt
from calib_lightning.runs import CLEAN
from calib_lightning.testing import check_predictor


def linear(seed=0, classes=3):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, classes))
    model[1].weight.data.normal_().sub_(model[1].weight.mean(1, keepdim=True))
    return model


PIXELS = 0.25 + 0.5 * torch.rand(60, 1, 8, 8, generator=torch.Generator().manual_seed(0))
LABELS = (linear()(PIXELS) / 1.5).softmax(1).multinomial(1, generator=torch.Generator().manual_seed(0))[:, 0]
DATA = TensorDataset(PIXELS, LABELS)


def nll(logits, labels=LABELS):
    return pytest.approx(functional.cross_entropy(logits.double(), labels).item(), rel=1e-5)


def clean_record(results, index=0):
    return results._records.load(results._records.predictors()[index], CLEAN)


def top2(probabilities, labels):
    return (probabilities.argsort(1)[:, -2:] == labels[:, None]).any(1).mean()


def top2_in_torch(probabilities, labels):
    return (probabilities.topk(2).indices == labels[:, None]).any(1).double().mean()


def test_each_row_is_what_the_models_give_and_nothing_else_happens(tmp_path, capfd):
    mine = nn.Sequential(nn.BatchNorm2d(1), nn.Dropout(), linear()).double().train()
    several, before = [linear(seed) for seed in range(3)], copy.deepcopy(mine.state_dict())
    other = TensorDataset(PIXELS[:20].flip(3), LABELS[:20])
    shifts = {"fog": "fog", "dark": lambda pixels: pixels.div_(2), "site2": other, "noisy": torch.rand_like}
    states = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()
    options = {"shifts": shifts, "severities": [2], "metrics": {"top2": top2, "again": top2_in_torch}, "resamples": 50}
    loader = DataLoader(DATA, batch_size=7)
    results = evaluate({"mine": mine, "three": Predictor(several)}, loader, mean=[0.1], std=[2], **options)

    assert torch.equal(states[0], torch.get_rng_state()) and (states[1] == np.random.get_state()[1]).all()
    assert states[2] == random.getstate() and not list(tmp_path.iterdir()) and capfd.readouterr().out == ""
    assert mine.training and all(each.requires_grad for model in (mine, *several) for each in model.parameters())
    torch.testing.assert_close(mine.state_dict(), before, atol=0, rtol=0)

    table, foggy = results.table.set_index(["predictor", "shift"]), corrupt((255 * PIXELS).round().byte(), "fog", 2)
    for shift, pixels in {"clean": PIXELS, "dark": PIXELS / 2, "fog": foggy / 255, "site2": other.tensors[0]}.items():
        inputs, labels = (pixels - 0.1) / 2, LABELS[: len(pixels)]
        mean = torch.stack([model(inputs).softmax(1) for model in several]).mean(0).detach()
        assert table.nll["mine", shift] == nll(mine.eval()(inputs.double()), labels)
        assert table.nll["three", shift] == nll(mean.log(), labels)
        assert table.top2["three", shift] == table.again["three", shift] == top2(mean.numpy(), labels.numpy())
    assert (table.top2_low <= table.top2).all() and (table.top2_low < table.top2_high).all()
    again = evaluate({"mine": mine}, DATA, mean=0.1, std=2, **options)
    pd.testing.assert_frame_equal(again.table, results.table.query("predictor == 'mine'"))


def test_a_users_metric_gets_the_bootstrap_interval_that_ours_gets():
    own = {"mine": lambda probs, _: probs.max(1).mean(), "ece": metrics.ece}
    row = evaluate(linear(), DATA, metrics=own, resamples=40).table.iloc[0]
    assert row.predictor == "model"
    assert (row.mine_low, row.mine_high) == pytest.approx((row.confidence_low, row.confidence_high), abs=0.02)


def test_scores_see_raw_logits_through_calibrators_and_nested_predictors():
    models = [linear(seed) for seed in range(3)]
    nested = calibrate(Predictor([Predictor(models[:2]), models[2]]), DATA)
    scores = {"mine": lambda logits: -logits.logsumexp(-1).mean(0), "energy": "energy", "max_logit": "max_logit"}
    record = clean_record(evaluate(nested, DATA, scores=scores, resamples=0))
    logits = np.stack([model(PIXELS).detach().double().numpy() for model in models])[:, record.ids]
    for name in ("mine", "energy"):
        np.testing.assert_allclose(record.uncertainties[name], -special.logsumexp(logits, 2).mean(0), atol=1e-5)
    np.testing.assert_allclose(record.uncertainties["max_logit"], -logits.mean(0).max(1), atol=1e-5)


@pytest.mark.parametrize(
    ("attack", "dual", "budget"),
    [
        ("pgd", 1, 0.01),
        (foolbox.attacks.LinfDeepFoolAttack(), 1, 0.01),
        (foolbox.attacks.LinfPGD(steps=20, rel_stepsize=0.2).repeat(2), 1, 0.01),
        (foolbox.attacks.L2DeepFoolAttack(), 2, 0.06),
        (foolbox.attacks.L2FastGradientAttack(), 2, 0.06),
    ],
)
def test_attacks_find_the_robust_accuracy_of_a_linear_model(attack, dual, budget):
    model = linear(classes=2)
    logits = model(PIXELS).detach()
    margins, normal = (logits[:, 0] - logits[:, 1]).abs(), model[1].weight[0] - model[1].weight[1]
    expected = (margins > budget * normal.norm(dual)).double().mean().item()
    data = TensorDataset(PIXELS, logits.argmax(1))
    row = evaluate(model, data, attacks={"mine": attack}, budgets=[budget], resamples=0).table.iloc[1]
    assert 0.2 < expected < 0.9 and row.accuracy == pytest.approx(expected)
    assert (row.attack, row.epsilon, row.norm) == ("mine", budget, "linf" if dual == 1 else "l2")


class Cheat(foolbox.attacks.base.FixedEpsilonAttack):
    distance = foolbox.distances.linf

    def __init__(self, step):
        self.step = step

    def run(self, model, inputs, criterion, *, epsilon):
        return inputs + self.step


class Rounding(nn.Module):
    def forward(self, pixels):
        return (8 * pixels).round() / 8


def test_a_masked_gradient_is_reported():
    attacks = {"theirs": foolbox.attacks.LinfFastGradientAttack()}
    with pytest.warns(UserWarning, match="gradients vanish"):
        results = evaluate(nn.Sequential(Rounding(), linear()), DATA, attacks=attacks, budgets=0.1, resamples=0)
    assert "gradients vanish" in results.warnings[0]


def test_a_report_keeps_names_as_text_and_can_be_made_again(calib, tmp_path, monkeypatch):
    skip_figures(monkeypatch, "built")
    name, shift, attack = "=1+1 <b>$x$ ../up", "../../ünder <i>", "a/b"
    options = {"attacks": {attack: "fgsm"}, "budgets": [0.01], "metrics": {"top2": top2}, "resamples": 10}
    results = evaluate({name: linear(), "sgd": linear(1)}, DATA, shifts={shift: torch.sqrt, "haze": "fog"}, **options)
    page = results.report("deep/page").read_text()
    assert "&lt;b&gt;$x$" in page and "<i>" not in page and "haze 5" in page and "top2" in page
    assert [path.name for path in tmp_path.glob("deep/*")] == ["page"]
    written = pd.read_csv("deep/page/results.csv")
    assert written.predictor[0] == "'" + name and set(written["shift"]) == {"clean", shift, "haze"}
    np.testing.assert_allclose(written[["nll", "top2_high"]], results.table[["nll", "top2_high"]], rtol=1e-7)
    calib("task=report", "runs=deep/page", "report.resamples=10")
    assert pd.read_csv("deep/page/results.csv").equals(written)

    skip_figures(monkeypatch)
    evaluate({name: linear(2), "sgd": linear(3)}, DATA, shifts={shift: torch.sqrt}, out="deep/second", resamples=0)
    calib("task=report", "runs=deep", "report.resamples=10")
    rows = pd.read_csv("deep/comparison.csv").query("suite.notna() and baseline == 'sgd'").set_index("suite")
    assert rows.paired_seeds[["clean images", f"shifted images ({shift})"]].tolist() == [2, 2]

    evaluate({"sgd": linear(1)}, DATA, out="deep/page", resamples=0)
    assert pd.read_csv("deep/page/results.csv").predictor.equals(written.predictor)  # The other model stays.
    with pytest.raises(ValueError, match="holds results for other data"):
        evaluate(linear(), DATA, limit=10, out="deep/page")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"predictors": [linear()]}, "a dict of them by name"),
        ({"predictors": {"a": linear(), "b": linear(classes=4)}}, "differ in their number of classes"),
        ({"predictors": {"a": nn.Linear(5, 3)}}, r"a must take pixels \[3, 1, 8, 8\] to logits"),
        ({"predictors": linear().append(nn.Softmax(1))}, "returns probabilities"),
        ({"data": TensorDataset(PIXELS, LABELS + 0.5)}, "no class's number"),
        ({"shifts": ["smog"]}, "not one of .*fog"),
        ({"shifts": [torch.sqrt]}, "a dict that gives each of your own a name"),
        ({"shifts": {"clean": torch.sqrt}}, "no shift can be named clean"),
        ({"shifts": {"x": lambda pixels: pixels[0]}}, r"shift x must take .* it gave float32 \[1, 8, 8\]"),
        ({"shifts": {"x": lambda pixels: 255 * pixels}}, "clamp them"),
        ({"shifts": {"x": 3}}, "a name, a function of pixels or a data set"),
        ({"attacks": {"x": foolbox.attacks.LinfPGD()}}, "needs budgets="),
        ({"attacks": {"x": foolbox.attacks.LinfPGD}, "budgets": [0.1]}, "attack object of foolbox"),
        ({"attacks": {"x": foolbox.attacks.SpatialAttack()}, "budgets": [0.1]}, "needs a `distance`"),
        ({"attacks": {"x": foolbox.attacks.LinfPGD()}, "budgets": [8]}, "did you mean 8/255"),
        ({"attacks": {"x": Cheat(0.11)}, "budgets": [0.1]}, "x left its budget"),
        ({"attacks": {"x": Cheat(0.5)}, "budgets": [0.6]}, r"or the range \[0, 1\]"),
        ({"attacks": ["pgd"], "budgets": {"pdg": [0.1]}}, "pdg, which is not among the attacks"),
        ({"scores": {"x": lambda logits: logits.logsumexp(-1)}}, r"score x .* gave float32 \[1, 3\]"),
        ({"scores": {"entropy": torch.sum}}, "one of ours"),
        ({"metrics": {"x": lambda probabilities, labels: probabilities[0]}}, "metric x must take .* to a number"),
        ({"metrics": {"nll": top2}}, "a column nll of its own"),
        ({"precision": "fp8"}, "precision=fp8"),
    ],
)
def test_what_evaluate_refuses(options, message):
    with pytest.raises(ValueError, match=message):
        evaluate(**{"predictors": linear(), "data": DATA, "out": "out"} | options)
    assert not Path("out").exists()


def test_a_temperature_is_the_best_one_and_normalising_happens_once():
    logits = linear()((PIXELS - 0.5) / 0.4).detach().double()
    best = optimize.minimize_scalar(lambda t: functional.cross_entropy(logits / t, LABELS).item(), bounds=(0.1, 50)).x
    better = calibrate(linear(), DATA, "temperature", mean=[0.5], std=[0.4])
    for predictor in (better, calibrate(calibrate(better, DATA, "vector"), DATA)):
        torch.testing.assert_close(predictor(PIXELS).double(), (logits / best).log_softmax(1), atol=1e-4, rtol=0)
    assert evaluate(better, DATA, mean=[0.5], std=[0.4], resamples=0).table.nll[0] == nll(logits / best)


class Platt:
    def __init__(self, module):
        self.module = module

    def fit(self, log_probs, labels):
        self.given = log_probs, labels
        return self.module


def test_a_users_calibrator():
    calibrator = Platt(nn.Linear(3, 3))
    better, log_probs = calibrate(linear(), DATA, calibrator), linear()(PIXELS).log_softmax(1)
    assert functional.nll_loss(*calibrator.given).item() == nll(log_probs) and calibrator.module.weight.requires_grad
    torch.testing.assert_close(better(PIXELS), calibrator.module(log_probs).log_softmax(1))
    for bad, message in [("platt", "expected one of"), (Platt(None), "not None"), (Platt(nn.Linear(3, 2)), "it gave")]:
        with pytest.raises(ValueError, match=message):
            calibrate(linear(), DATA, bad)


def test_a_predictor_keeps_the_weights_that_it_was_given():
    def reloaded(model):
        for seed in (1, 2):
            model.load_state_dict(linear(seed).state_dict())
            yield model

    expected = (linear(1)(PIXELS).softmax(1) + linear(2)(PIXELS).softmax(1)) / 2
    torch.testing.assert_close(Predictor(reloaded(linear()))(PIXELS).exp(), expected)
    assert len(Predictor(linear()).members) == 1  # A Sequential is a model, and no list of them.


@pytest.mark.parametrize("seed", range(5))
def test_the_metrics_on_arrays_against_their_definitions(seed):
    generator = np.random.default_rng(seed)
    probs, labels = generator.dirichlet(np.ones(4) / 2, 200), generator.integers(4, size=200)
    confidence, right = probs.max(1), probs.argmax(1) == labels
    bins = np.ceil(15 * confidence)
    expected = {
        "accuracy": sklearn.accuracy_score(labels, probs.argmax(1)),
        "nll": sklearn.log_loss(labels, probs),
        "brier": 4 * sklearn.mean_squared_error(np.eye(4)[labels], probs),
        "ece": sum(abs((confidence - right)[bins == each].sum()) for each in set(bins)) / 200,
        "aurc": np.mean(np.cumsum(~right[np.argsort(-confidence)]) / np.arange(1, 201)),
    }
    for given in (probs, labels), (torch.tensor(probs, requires_grad=True).float(), torch.tensor(labels)):
        assert {name: getattr(metrics, name)(*given) for name in expected} == pytest.approx(expected, rel=1e-5)


def test_the_metrics_on_arrays_take_only_probabilities_and_classes():
    assert metrics.nll([[1, 0]], [1]) == math.inf and metrics.brier([[1, 0]], [1]) == 2
    for probs, labels, message in [
        ([[2.0, -1]], [0], "softmax"),
        ([[0.5, 0.5]], [2], "from 0 to 1"),
        ([[0.5, 0.5]], [-1], "from 0 to 1"),
        ([[0.5, 0.5]], [[0]], r"labels \[N\]"),
        ([0.3, 0.7], [0, 1], r"\[N, K\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            metrics.ece(probs, labels)


class Before(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.change, self.model = change, linear()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, pixels):
        return self.model(self.change(self, pixels))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda _, pixels: functional.dropout(pixels), "same answer each time"),
        (lambda _, pixels: pixels - pixels.mean(0), "in any batch"),
        (lambda _, pixels: pixels.detach(), "gradient"),
        (lambda _, pixels: pixels.round(), "gradient"),
        (lambda _, pixels: pixels.sub_(0.5), "its input in place"),
        (lambda _, pixels: pixels / 0, "finite"),
        (lambda self, pixels: pixels + 0 * self.calls.add_(1).item(), "weights or buffers"),
        (lambda _, pixels: pixels[:1], "to logits"),
    ],
)
def test_the_public_checks_find_each_fault(change, message):
    with pytest.raises(AssertionError, match=message):
        check_predictor(Before(change), PIXELS[:4])


def test_the_public_checks_make_their_own_images_or_ask():
    assert check_predictor(nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(28 * 28, 3))) is None
    with pytest.raises(ValueError, match="pass pixels="):
        check_predictor(linear())
