"""Losses and evidential readouts against values worked by hand, and the training options."""

import math

import numpy as np
import pytest
import torch
from helpers import TINY, checkpoint, job_in, results, write_parquet
from scipy import special

from calib_lightning.predictors import Dirichlet, OneVsRest
from calib_lightning.training import (
    BinaryEvidentialClassifier,
    Classifier,
    EvidentialClassifier,
    TrainingOptions,
    mixup,
)
from calib_lightning.training.augmentation import augmix, jensen_shannon_loss
from calib_lightning.training.losses import evidential_loss, focal_loss

FIRST = torch.tensor([0])


def module(kind=Classifier, options=None, **own):
    classifier = kind(torch.nn.Flatten(), **own)
    classifier._recipe.options = TrainingOptions(**options or {})
    return classifier


def outputs_for(evidence, kind):
    evidence = torch.tensor(evidence)
    return evidence.log() if kind == "exp" else evidence.expm1().log()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, -math.log(0.8)),
        ({"label_smoothing": 0.1}, -0.95 * math.log(0.8) - 0.05 * math.log(0.2)),
        ({"focal_gamma": 2}, -0.04 * math.log(0.8)),
    ],
)
def test_cross_entropy_and_its_variants(options, expected):
    assert module(options=options).loss(torch.tensor([[0.8, 0.2]]).log() + 5, FIRST).item() == pytest.approx(expected)


def test_the_focal_loss_has_a_gradient_at_certainty():
    logits = torch.tensor([[100.0, 0]], requires_grad=True)
    focal_loss(logits, FIRST, 0.5).backward()
    assert logits.grad.isfinite().all()


@pytest.mark.parametrize("kind", ["exp", "softplus"])
def test_evidence_of_five_two_and_nothing(kind):
    """α = (6, 3, 1) and S = 10."""
    outputs, readout = outputs_for([[5.0, 2, 0]], kind), Dirichlet(kind)
    prediction = readout.predict(outputs[None])
    assert prediction.log_probs.exp()[0].tolist() == pytest.approx([0.6, 0.3, 0.1])
    assert prediction.uncertainties["vacuity"].item() == pytest.approx(0.3)
    classifier = module(EvidentialClassifier, readout=readout, kl_weight=0, kl_epochs=0)
    assert classifier.loss(outputs, FIRST).item() == pytest.approx(math.log(10 / 6))
    # KL(Dir(1, 3, 1) ‖ Dir(1)) = log(4! / (2! 2!)) + 2 (ψ(3) − ψ(5)) = log 6 − 7/6.
    classifier = module(EvidentialClassifier, readout=readout, kl_weight=0.5, kl_epochs=0)
    assert classifier.loss(outputs, FIRST).item() == pytest.approx(math.log(10 / 6) + (math.log(6) - 7 / 6) / 2)


@pytest.mark.parametrize(("epoch", "share"), [(0, 0), (1, 0.25), (4, 1), (9, 1)])
def test_the_kl_term_is_annealed(monkeypatch, epoch, share):
    monkeypatch.setattr(EvidentialClassifier, "current_epoch", epoch)
    classifier = module(EvidentialClassifier, readout=Dirichlet("exp"), kl_weight=2, kl_epochs=4)
    loss = classifier.loss(outputs_for([[5.0, 2, 0]], "exp"), FIRST).item()
    assert loss == pytest.approx(math.log(10 / 6) + 2 * share * (math.log(6) - 7 / 6))


@pytest.mark.parametrize("kind", ["exp", "softplus"])
def test_binary_evidence(kind):
    """α is (2, 8) for the first class and (3, 2) for the second, so the yes-probabilities are 0.8 and 0.4."""
    outputs, readout = outputs_for([[1.0, 7, 2, 1]], kind), OneVsRest(kind)
    prediction = readout.predict(outputs[None])
    assert prediction.log_probs.exp()[0].tolist() == pytest.approx([2 / 3, 1 / 3])
    assert prediction.per_class["vacuity"][0].tolist() == pytest.approx([0.2, 0.4])
    assert prediction.uncertainties["vacuity"].item() == pytest.approx(0.2)
    classifier = module(BinaryEvidentialClassifier, readout=readout, kl_weight=0, kl_epochs=0)
    assert classifier.loss(outputs, FIRST).item() == pytest.approx(-math.log(0.8) - math.log(0.6))


@pytest.mark.parametrize("kind", ["exp", "softplus"])
def test_the_correct_evidence_term(kind):
    """Vacuities of 0.3; and of 0.2 and 0.4, where the right answers have evidence of 7 and 2."""
    own = {"kl_weight": 0, "kl_epochs": 0, "correct_evidence_weight": 0.5}
    loss = module(EvidentialClassifier, readout=Dirichlet(kind), **own).loss(outputs_for([[5.0, 2, 0]], kind), FIRST)
    assert loss.item() == pytest.approx(math.log(10 / 6) - 0.5 * 0.3 * math.log(5))
    binary = module(BinaryEvidentialClassifier, readout=OneVsRest(kind), **own)
    expected = -math.log(0.8 * 0.6) - 0.5 * (0.2 * math.log(7) + 0.4 * math.log(2))
    assert binary.loss(outputs_for([[1.0, 7, 2, 1]], kind), FIRST).item() == pytest.approx(expected)


@pytest.mark.parametrize("kind", ["exp", "softplus"])
@pytest.mark.parametrize("output", [-200.0, -20.0, -15.0])
@pytest.mark.parametrize("weight", [0, 1])
def test_only_that_term_can_revive_an_answer_with_no_evidence(kind, output, weight):
    outputs = torch.full((1, 2), output, requires_grad=True)
    own = {"kl_weight": 0, "kl_epochs": 0, "correct_evidence_weight": weight}
    module(BinaryEvidentialClassifier, readout=OneVsRest(kind), **own).loss(outputs, FIRST).backward()
    assert outputs.grad[0].tolist() == pytest.approx([0, -weight], abs=1e-5)


def test_that_term_tells_runs_apart_only_when_it_is_on(tmp_path):
    for weight in (0, 1):
        method, job = job_in(
            tmp_path / str(weight), *TINY, "method=evidential", f"method.correct_evidence_weight={weight}"
        )
        for settings in (method.settings_of(job, "evidential"), method.training_settings()):
            assert ("correct_evidence_weight" in settings) == bool(weight)


@pytest.mark.parametrize("readout", [Dirichlet("exp"), Dirichlet("softplus"), OneVsRest("exp")])
def test_no_evidence_is_wholly_vacuous(readout):
    prediction = readout.predict(torch.full((1, 1, 200), -200.0))
    assert prediction.uncertainties["vacuity"].item() == pytest.approx(1)
    assert prediction.log_probs.min() == prediction.log_probs.max()


def test_huge_evidence_does_not_overflow():
    outputs = torch.tensor([[-500.0, 500, 0]], requires_grad=True)
    evidential_loss(Dirichlet("exp").log_alpha(outputs), FIRST, 1).backward()
    assert outputs.grad.isfinite().all() and outputs.grad[0, 1] > 0


def test_mixup_blends_labels_as_it_blends_images():
    torch.manual_seed(0)
    labels = torch.tensor([0, 1, 2, 1])
    views, others, share = mixup(torch.eye(3)[labels][None, :, :, None, None], labels, 2.0)
    assert 0.05 < share < 0.95
    torch.testing.assert_close(views[0, :, :, 0, 0], share * torch.eye(3)[labels] + (1 - share) * torch.eye(3)[others])


def test_the_consistency_loss():
    probs = np.array([[0.9, 0.1], [0.5, 0.5], [0.1, 0.9]])
    expected = math.log(2) - special.entr(probs).sum(1).mean()  # The mean's entropy less the mean entropy.
    assert jensen_shannon_loss(torch.tensor(probs).log()[:, None]).item() == pytest.approx(expected)


@pytest.mark.parametrize("channels", [1, 3])
def test_augmix_changes_images_and_keeps_their_range(channels):
    torch.manual_seed(0)
    pixels = torch.rand(20, channels, 16, 16)
    changed = augmix(pixels)
    assert changed.shape == pixels.shape and 0 <= changed.min() < changed.max() <= 1
    assert (changed - pixels).abs().mean() > 0.02


@pytest.mark.parametrize("option", [{"augmix": True}, {"prime": 1}])
@pytest.mark.parametrize("seed", range(3))
def test_mixed_precision_does_not_change_an_augmentation(option, seed):
    views = []
    for is_mixed in (False, True):
        torch.manual_seed(seed)
        with torch.autocast("cpu", torch.bfloat16, is_mixed):
            views.append(TrainingOptions(**option).views(torch.rand(20, 3, 16, 16)))
    assert torch.equal(*views)


@pytest.mark.slow
def test_every_option_changes_the_training(calib, tmp_path):
    options = ["seed=0", "training.label_smoothing=0.1", "training.focal_gamma=2", "training.mixup_alpha=1"]
    options += ["training.augmix=true", "training.augmix=true training.augmix_consistency=0"]
    options += ["training.prime=0.5", "training.prime=1", "training.prime=1 training.augmix=true"]
    losses = set()
    for index, option in enumerate(options):
        calib(*TINY, "task=train", "method=sgd", "trainer.max_epochs=1", *option.split(), f"out={index}")
        losses.add(checkpoint(tmp_path / str(index), "baseline")["history"][0]["train_loss"])
    assert len(losses) == len(options)


def linear(num_classes):
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, num_classes))


@pytest.mark.slow
def test_evidential_learning_with_a_hundred_classes(calib, tmp_path):
    generator = np.random.default_rng(0)
    centres, labels = generator.integers(40, 215, (100, 1, 8, 8)), np.arange(1500) % 100
    pixels = (centres[labels] + generator.integers(-40, 40, (1500, 1, 8, 8))).astype(np.uint8)
    write_parquet(tmp_path / "toy/train.parquet", pixels, labels)
    toy = ["data=parquet", "data.root=toy", "data.flip=false", "data.shift=0", "corruption=none", "attack=none"]
    toy += ["model=custom", "model._target_=test_losses.linear", "report.resamples=0", "method.calibrators=[]"]
    toy += ["trainer.max_epochs=10"]
    for method in ("sgd", "evidential", "binary_evidential"):
        calib(*toy, f"method={method}", f"out={method}")
        assert results(tmp_path / method).accuracy[0] >= 0.98
