"""Auto-PGD against its authors' implementation, and against the closed form of a linear model."""

import pytest
import torch
from helpers import request
from pyautoattack.autopgd_base import APGDAttack
from torch import nn

from calib_lightning.attacks.attack import log_odds
from calib_lightning.attacks.auto_pgd import ascend
from calib_lightning.base import PerSampleRNG

SHAPE = (1, 4, 4)


def craft(model, pixels, labels, budget, *overrides, ids=None):
    words = [f"attack.apgd.{word}" for word in ("steps=20", "restarts=2", *overrides)]
    attack = request("attack=apgd", *words).attack.chosen(1)[0].attack
    rng = PerSampleRNG(0, torch.arange(len(pixels)) if ids is None else ids)
    return attack.craft(model, pixels, labels, budget, rng).candidates[0]


def labelled_by(*layers, count=200):
    """A model of these layers, images, and its own answers to them."""
    model = nn.Sequential(nn.Flatten(), *layers).eval().requires_grad_(False)
    model[1].bias.copy_(-0.5 * model[1].weight.sum(1))  # So that the images lie around the boundaries.
    pixels = torch.rand(count, *SHAPE)
    return model, pixels, model(pixels).argmax(1)


class Sine(nn.Module):
    """It puts maxima inside the ball, where only a shrinking step finds them."""

    def forward(self, features):
        return (8 * features).sin()


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def test_it_takes_the_steps_of_the_authors_implementation():
    model, pixels, labels = labelled_by(nn.Linear(16, 32), Sine(), nn.Linear(32, 4))
    model, pixels = model.double(), pixels.double()
    start = (pixels + 0.2 * (2 * torch.rand_like(pixels) - 1)).clamp(0, 1)
    queries = []
    model.register_forward_pre_hook(lambda _, inputs: queries.append(inputs[0].detach().clone()))

    theirs = APGDAttack(model, n_iter=100, eps=0.2, loss="ce", device="cpu")
    theirs.init_hyperparam(pixels)
    theirs.attack_single_run(pixels, labels, x_init=start)
    ascend(model, lambda logits, labels: -log_odds(logits, labels), pixels, labels, start, 0.2, 100)

    expected, ours = torch.stack(queries).chunk(2)  # Each [101, N, C, H, W].
    is_same = ((expected - ours).abs() < 1e-6).flatten(2).all(2)
    assert is_same[:42].all()  # The first checkpoint, and all the way to the second.
    # Paths may then part, by rounding, and since their code counts rises otherwise than their paper. They end as high.
    assert is_same.all(0).float().mean() > 1 / 3
    their_end, our_end = (-log_odds(model(path[-1]), labels).mean() for path in (expected, ours))
    assert our_end.item() == pytest.approx(their_end.item(), rel=0.002)


@pytest.mark.parametrize("scale", [1, 1000])
@pytest.mark.parametrize("classes", [2, 3, 10])
def test_a_linear_model_keeps_exactly_the_images_that_the_closed_form_says(classes, scale):
    layer = nn.Linear(16, classes)
    model, pixels, labels = labelled_by(layer)
    layer.weight *= scale
    layer.bias *= scale
    # Each class's margin over the label is highest in a corner of the ball, cut to [0, 1].
    slopes = layer.weight - layer.weight[labels, None]  # [N, K, D]
    corners = (pixels.flatten(1)[:, None] + 0.05 * slopes.sign()).clamp(0, 1)
    margins = (slopes * corners).sum(2) + layer.bias - layer.bias[labels, None]
    robust = margins.amax(1) <= 0
    assert 0.1 < robust.float().mean() < 0.9
    assert torch.equal(model(craft(model, pixels, labels, 0.05, "targets=9")).argmax(1) == labels, robust)


def test_a_target_finds_the_class_that_the_likeliest_one_hides():
    layer = nn.Linear(16, 3)
    model, *_ = labelled_by(layer)
    # Class 1 is close but out of reach. Class 2 is far behind, and wins only in the corner where all pixels are high.
    layer.weight.copy_(torch.tensor([0.0, -0.1, 20.0])[:, None])
    layer.bias.copy_(torch.tensor([0.0, -1.0, -30.0]) - 0.5 * layer.weight.sum(1))
    pixels, labels = torch.full((1, *SHAPE), 0.5), torch.tensor([0])
    assert model(craft(model, pixels, labels, 0.1, "targets=1")).argmax() == 0
    assert model(craft(model, pixels, labels, 0.1, "targets=2")).argmax() == 2


def test_later_runs_take_only_the_images_that_are_still_right():
    model, pixels, labels = labelled_by(nn.Linear(16, 2))
    sizes = []
    with model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0]))):
        attacked = craft(model, pixels, labels, 0.05)
    survivors = (model(attacked).argmax(1) == labels).sum()
    assert 0 < survivors < 200
    assert sizes == [200] * (1 + 21) + [survivors] * 2 * 21  # Two classes leave one target.


def test_an_image_is_attacked_alike_in_any_batch():
    model, pixels, labels = labelled_by(nn.Linear(16, 32), Sine(), nn.Linear(32, 4), count=30)
    whole = craft(model, pixels, labels, 0.03, "steps=1")
    assert 0 < (model(whole).argmax(1) == labels).sum() < 30
    rows = torch.arange(29, 0, -2)
    torch.testing.assert_close(craft(model, pixels[rows], labels[rows], 0.03, "steps=1", ids=rows), whole[rows])
    assert not torch.allclose(craft(model, pixels[rows], labels[rows], 0.03, "steps=1"), whole[rows])
