"""Attacks against closed forms and plain autograd."""

import copy
from collections import Counter

import foolbox
import pytest
import torch
from helpers import request
from torch import nn
from torch.nn import functional

from calib_lightning.attacks import AttackResult, perturbation_size
from calib_lightning.attacks.gradient import Fgsm
from calib_lightning.base import PerSampleRNG
from calib_lightning.models import Network
from calib_lightning.models.convnets import small_cnn
from calib_lightning.predictors import Predictor, Temperature, activations

SHAPE = (1, 8, 8)
SHORTENED = {"cw": ["steps=60", "searches=4", "confidence=0"], "fgsm": [], "autoattack": []}
KINDS = ["fgsm", "pgd", "pgd_l2", "apgd", "confidence", "cw"]


def attack(kind, *overrides):
    overrides = [f"attack.{kind}.{each}" for each in (*SHORTENED.get(kind, ["steps=20"]), *overrides)]
    return request(f"attack={kind}", *overrides).attack.chosen(100)[0].attack


def craft(attack, model, pixels, labels, budget, ids=None):
    return attack.craft(
        model, pixels, labels, budget, PerSampleRNG(0, torch.arange(len(pixels)) if ids is None else ids)
    )


def linear(gain=1.0, count=100):
    """A two-class model, images well inside [0, 1], its own labels, its weights and each image's margin."""
    torch.manual_seed(0)
    layer, pixels = nn.Linear(64, 2), 0.3 + 0.4 * torch.rand(count, *SHAPE)
    with torch.no_grad():
        layer.weight *= 10 * gain
        layer.bias.copy_(-0.5 * layer.weight.sum(1))
    model = Predictor([nn.Sequential(nn.Flatten(), layer)])
    logits = layer(pixels.flatten(1)).double()
    return model, pixels, logits.argmax(1), (layer.weight[0] - layer.weight[1]).double(), logits.diff().abs()[:, 0]


def average(members=3):
    torch.manual_seed(0)
    return Predictor(Network(small_cnn(4, 1, [8]), [0.5], [0.05]) for _ in range(members))


@pytest.mark.parametrize("gain", [1, 1000])
@pytest.mark.parametrize(("kind", "budget"), [("fgsm", 0.01), ("pgd", 0.01), ("confidence", 0.01), ("pgd_l2", 0.12)])
def test_a_linear_model_keeps_exactly_the_images_that_the_closed_form_says(kind, budget, gain):
    model, pixels, labels, weights, margins = linear(gain)
    robust = margins > budget * weights.norm(2 if kind == "pgd_l2" else 1)  # The dual norm.
    crafted = craft(attack(kind), model, pixels, labels, budget)
    assert 0.2 < robust.float().mean() < 0.8
    assert torch.equal(model(crafted.candidates[0]).argmax(1) == labels, robust)
    assert not crafted.zero_gradient.any()


def test_carlini_wagner_finds_the_distance_to_the_boundary():
    model, pixels, labels, weights, margins = linear(count=30)
    closest = craft(attack("cw"), model, pixels, labels, 1).candidates[0]
    ratio = perturbation_size(closest, pixels, "l2") / (margins / weights.norm())
    assert (model(closest).argmax(1) != labels).all()
    assert ratio.min() > 0.999 and ratio.median() < 1.1


def test_carlini_wagner_finds_a_boundary_that_is_nearer_than_its_first_step():
    model, pixels, labels, weights, margins = linear(count=30)
    closest = craft(attack("cw", "learning_rate=0.3", "steps=50"), model, pixels, labels, 1).candidates[0]
    ratio = perturbation_size(closest, pixels, "l2") / (margins / weights.norm())
    # A step along the gradient's signs is this much longer than one along the gradient.
    assert 0.999 < ratio.min() <= ratio.max() < 1.1 * weights.norm() * weights.numel() ** 0.5 / weights.norm(1)


def test_a_carlini_wagner_that_misses_its_margin_gives_no_black_image_and_keeps_what_it_found():
    model, pixels, labels, *_ = linear(count=10)
    closest, confident = craft(attack("cw", "confidence=1e4"), model, pixels, labels, 1).candidates
    assert torch.equal(confident, pixels)
    assert (model(closest).argmax(1) != labels).all()


def test_autoattack_agrees_with_the_closed_form():
    model, pixels, labels, weights, margins = linear(count=8)
    budget = 0.02
    attacked = craft(attack("autoattack"), model, pixels, labels, budget).candidates[0]
    robust = margins > budget * weights.norm(1)
    assert robust.any() and not robust.all()
    assert torch.equal(model(attacked).argmax(1) == labels, robust)


@pytest.mark.parametrize("temperature", [1.0, 3.0])
def test_the_gradient_goes_through_the_average_and_the_calibrator(temperature):
    predictor, pixels, labels = (
        average().calibrated(Temperature(temperature)),
        torch.rand(6, *SHAPE),
        torch.arange(6) % 4,
    )
    exact = pixels.double().requires_grad_()
    mean = torch.stack([copy.deepcopy(member).double()(exact).softmax(1) for member in predictor.members]).mean(0)
    (expected,) = torch.autograd.grad(functional.cross_entropy(mean.log() / temperature, labels), exact)

    (ours,) = torch.autograd.grad(functional.nll_loss(predictor(pixels.requires_grad_()), labels), pixels)
    torch.testing.assert_close(ours.double(), expected, rtol=1e-3, atol=1e-7)
    stepped = craft(attack("fgsm"), predictor, pixels.detach(), labels, 0.01).candidates[0]
    torch.testing.assert_close(stepped, (pixels + 0.01 * expected.sign().float()).clamp(0, 1))


def test_our_objective_takes_the_steps_of_foolboxs_own():
    predictor, pixels, labels = average(), torch.rand(6, *SHAPE), torch.arange(6) % 4
    _, theirs, _ = foolbox.attacks.FGSM()(foolbox.PyTorchModel(predictor, (0, 1), "cpu"), pixels, labels, epsilons=0.03)
    torch.testing.assert_close(craft(attack("fgsm"), predictor, pixels, labels, 0.03).candidates[0], theirs)


def test_members_run_again_only_if_their_activations_do_not_fit(monkeypatch):
    model, pixels, calls = average(6), torch.rand(8, 1, 32, 32, requires_grad=True), Counter()
    for index, member in enumerate(model.members):
        member.register_forward_pre_hook(lambda *_, index=index: calls.update([index]))

    def gradient(room):
        calls.clear()
        monkeypatch.setattr(activations, "_MOST_BYTES", room)
        return torch.autograd.grad(model(pixels)[:, 0].sum(), pixels)[0], [calls[index] for index in range(6)]

    (kept, once), (again, twice) = gradient(1e9), gradient(0)
    # The first shows its size in a pass that, if there is no room, is not kept.
    assert (once, twice) == ([1] * 6, [3] + [2] * 5) and torch.equal(kept, again)
    sizes = [gradient(room)[1].count(1) for room in (1e5, 3e5, 1e6, 3e6)]
    assert sizes == sorted(sizes) and any(1 < size < 6 for size in sizes)


@pytest.mark.parametrize("kind", KINDS)
def test_an_attack_stays_in_bounds_and_changes_nothing_else(kind):
    torch.manual_seed(0)
    network = Network(small_cnn(4, 1, [8]), [0.5], [0.05]).eval().requires_grad_(kind != "cw")
    pixels, labels, chosen = torch.rand(5, *SHAPE).round(), torch.arange(5) % 4, attack(kind)
    before, state = copy.deepcopy(network.state_dict()), torch.get_rng_state()
    with torch.inference_mode():
        frozen = pixels.clone()
        crafted = craft(chosen, network, frozen, labels, 0.1)
    for candidate in crafted.candidates:
        assert candidate.min() >= 0 and candidate.max() <= 1
        assert chosen.minimises or 0 < perturbation_size(candidate, pixels, chosen.norm).max() <= 0.1 + 1e-6
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(frozen, pixels) and torch.equal(state, torch.get_rng_state())
    assert all(parameter.grad is None for parameter in network.parameters())
    with pytest.raises(ValueError, match=r"pixels in \[0, 1\], not \[-2, 2\]"):
        craft(chosen, network, 4 * pixels - 2, labels, 0.1)


def test_an_attack_that_oversteps_is_caught(monkeypatch):
    model, pixels, labels, *_ = linear()
    monkeypatch.setattr(Fgsm, "_craft", lambda *_: AttackResult([pixels + 0.0101], labels < 0))
    with pytest.raises(RuntimeError, match="left its budget"):
        craft(attack("fgsm"), model, pixels, labels, 0.01)


@pytest.mark.parametrize("kind", ["pgd", "pgd_l2"])
def test_a_random_start_belongs_to_its_image(kind):
    model, pixels, labels, *_ = linear()
    short, rows = attack(kind, "steps=1"), torch.tensor([7, 2])
    whole = craft(short, model, pixels, labels, 0.1).candidates[0]
    torch.testing.assert_close(craft(short, model, pixels[rows], labels[rows], 0.1, rows).candidates[0], whole[rows])
    assert not torch.allclose(craft(short, model, pixels[rows], labels[rows], 0.1).candidates[0], whole[rows])


@pytest.mark.parametrize("kind", KINDS)
def test_a_masked_gradient_is_noticed(kind):
    model, pixels, labels, *_ = linear(count=5)
    model.members[0].register_forward_pre_hook(lambda _, inputs: (inputs[0] * 255).round() / 255)
    labels = model(pixels).argmax(1)
    assert craft(attack(kind), model, pixels, labels, 0.001).zero_gradient.all()


def test_the_attack_on_confidence_ends_surer_than_pgd():
    torch.manual_seed(0)
    layer, pixels = nn.Linear(64, 10), 0.3 + 0.4 * torch.rand(50, *SHAPE)
    model = Predictor([nn.Sequential(nn.Flatten(), layer)])
    labels = model(pixels).argmax(1)
    pgd, sure = (model(craft(attack(k), model, pixels, labels, 0.25).candidates[0]) for k in ("pgd", "confidence"))
    assert (sure.argmax(1) != labels).all()
    assert sure.amax(1).exp().mean() > pgd.amax(1).exp().mean() + 0.05


def test_selections():
    def chosen(*overrides):
        plans = request(*overrides).attack.chosen(400)
        return [(plan.attack.kind, plan.attack.iterations, plan.budget, plan.images) for plan in plans]

    assert chosen() == [("fgsm", 1, 2 / 255, 100), ("pgd", 10, 2 / 255, 100)]
    assert chosen("attack=pgd") == [("pgd", 50, level / 255, 400) for level in range(1, 9)]
    assert chosen("attack=[fgsm,quick]", "attack.budgets=[8/255]") == [
        ("fgsm", 1, 8 / 255, 400),
        ("pgd", 10, 8 / 255, 100),
    ]
