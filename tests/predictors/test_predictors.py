import itertools
import math

import pytest
import torch
from torch import nn

from calib_lightning.methods.sampler import search_scale
from calib_lightning.models import Network
from calib_lightning.models.convnets import small_cnn
from calib_lightning.predictors import (
    Offloader,
    Predictor,
    SoftmaxMean,
    Temperature,
    copy_with_weights,
    fit_temperature,
    members,
)


def network(seed):
    torch.manual_seed(seed)
    return Network(nn.Sequential(small_cnn(3, 1, [4]), nn.Dropout()), [0.5], [0.2], size=8)


@pytest.fixture
def pixels():
    return torch.rand(5, 1, 12, 12, generator=torch.Generator().manual_seed(0))


def test_probabilities_are_averaged_not_logits():
    outputs = torch.tensor([[[0.9, 0.1]], [[0.5, 0.5]]]).log() + torch.tensor([3.0, -7.0])[:, None, None]
    prediction = SoftmaxMean().predict(outputs)
    assert prediction.log_probs.exp()[0].tolist() == pytest.approx([0.7, 0.3])
    expected = {"one_minus_confidence": 0.3, "entropy": 0.610864, "mutual_information": 0.101749, "spread": 0.2}
    assert {name: value.item() for name, value in prediction.uncertainties.items()} == pytest.approx(expected, abs=1e-5)


def test_one_member_has_no_disagreement_and_extreme_logits_stay_exact():
    prediction = SoftmaxMean().predict(torch.tensor([[[40.0, 0, -200]]], dtype=torch.bfloat16))
    assert list(prediction.uncertainties) == ["one_minus_confidence", "entropy"]
    assert prediction.log_probs.tolist() == [[0, -40, -240]]
    assert prediction.uncertainties["one_minus_confidence"].item() == pytest.approx(math.exp(-40), rel=1e-5, abs=0)


@pytest.mark.parametrize("offset", [0, 100])
def test_the_temperature_of_a_known_case(offset):
    logits, labels = torch.tensor([[2.0, 0.0]] * 4) + offset, torch.tensor([0, 0, 0, 1])
    temperature, warning = fit_temperature(logits, labels)
    assert (temperature, warning) == (pytest.approx(2 / math.log(3)), None)
    assert nn.functional.nll_loss(Temperature(temperature)(logits), labels).item() == pytest.approx(0.5623, abs=5e-5)


def test_a_temperature_that_the_data_cannot_settle():
    logits = torch.tensor([[9.0, 0.0]] * 3)
    temperature, warning = fit_temperature(logits, torch.ones(3, dtype=int))
    assert temperature == 100 and "bound" in warning
    temperature, warning = fit_temperature(logits, torch.zeros(3, dtype=int))
    assert temperature == 1 and "no validation image is wrong" in warning


@pytest.mark.parametrize("margin", [1e-4, 0.01, 0.1])
def test_one_narrow_mistake_does_not_sharpen_the_temperature(margin):
    logits = torch.tensor([[0.5, 0.0]] + [[3.0, 0.0]] * 8 + [[0.0, margin]])
    temperature, warning = fit_temperature(logits, torch.zeros(10, dtype=int))
    assert temperature == 1 and "too few validation images are wrong" in warning


@pytest.mark.parametrize(("right", "wrong", "is_fitted"), [(6, 1, False), (9, 1, True), (6, 3, False), (30, 15, True)])
def test_a_temperature_below_one_needs_a_wald_interval_that_excludes_zero(right, wrong, is_fitted):
    log_odds, standard_error = math.log(right / wrong), math.sqrt(1 / right + 1 / wrong)
    assert (log_odds > 1.96 * standard_error) == is_fitted
    logits, labels = torch.tensor([[0.5, 0.0]] * (right + wrong)), torch.tensor([0] * right + [1] * wrong)
    assert fit_temperature(logits, labels)[0] == pytest.approx(0.5 / log_odds if is_fitted else 1)


def test_no_small_split_gives_a_calibrated_model_a_ruinous_temperature():
    torch.manual_seed(0)
    labels = torch.randint(3, (6000,))
    logits = 2.6 * (torch.randn(6000, 3) + 2.6 * nn.functional.one_hot(labels))  # The classes' true log-odds.
    lowest = min(fit_temperature(*split)[0] for split in zip(logits.split(15), labels.split(15), strict=True))
    assert nn.functional.cross_entropy(logits / lowest, labels) < 1.5 * nn.functional.cross_entropy(logits, labels)


@pytest.mark.parametrize(("best", "found"), [(0.5, 0.5), (4, 4), (0.13, 0.125), (1e6, 64), (1e-6, 2**-7)])
def test_the_scale_search_finds_the_minimum(best, found):
    assert search_scale(lambda scale: math.log(scale / best) ** 2, 0.5) == found


def test_the_scale_search_stops_before_an_overflow():
    assert search_scale(lambda scale: -scale if scale < 4 else math.nan, 0.5) == 2


def test_members_share_what_the_posterior_leaves_out():
    base = network(0)
    member = copy_with_weights(base, {"backbone.0.head.bias": torch.ones(3)})
    assert member.backbone[0].head.weight is base.backbone[0].head.weight
    assert member.backbone[0].head.bias.tolist() == [1, 1, 1] != base.backbone[0].head.bias.tolist()
    assert not {buffer.data_ptr() for buffer in member.buffers()} & {buffer.data_ptr() for buffer in base.buffers()}


def test_members_on_disk_give_the_same_answers(tmp_path, monkeypatch, pixels):
    base = network(0)
    drawn = [copy_with_weights(base, dict(network(seed).named_parameters())) for seed in (1, 2, 3)]
    drawn[2].backbone[0].features[0][2].running_mean += 1
    free = itertools.chain([100, 90], itertools.repeat(10))
    monkeypatch.setattr(members, "free_memory", lambda device: next(free))
    room = Offloader(torch.device("cpu"), tmp_path)
    placed = [room.place(member, base) for member in drawn]
    assert [a is b for a, b in zip(placed, drawn, strict=True)] == [True, False, False]
    assert torch.equal(Predictor(placed)(pixels), Predictor(drawn)(pixels))
    assert not list(tmp_path.iterdir())
