import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch.nn import functional

from calib_lightning.predictors import Temperature, fit_temperature
from calib_lightning.predictors.calibrators import choose_prior_precision, fit_affine


def miscalibrated(rows, weight, bias, seed=0):
    """Log-probabilities, and labels that follow softmax(weight · those + bias)."""
    generator = torch.Generator().manual_seed(seed)
    log_probs = (2 * torch.randn(rows, len(bias), generator=generator)).log_softmax(1)
    truth = (log_probs @ weight.T + bias).softmax(1)
    return log_probs, truth.multinomial(1, generator=generator)[:, 0], truth


def test_for_two_classes_it_is_beta_calibration():
    """Which is logistic regression on log p and −log(1 − p) (Kull et al. 2017)."""
    log_probs, labels, _ = miscalibrated(500, torch.diag(torch.tensor([0.3, 1.2])), torch.tensor([0.5, 0]))
    features = torch.stack([log_probs[:, 1], -log_probs[:, 0]], 1).double().numpy()
    expected = LogisticRegression(C=1e12, tol=1e-10).fit(features, labels).predict_proba(features)
    np.testing.assert_allclose(fit_affine(log_probs, labels, True, 1e-8)(log_probs).exp(), expected, atol=1e-3)


@pytest.mark.parametrize("full", [False, True])
def test_it_recovers_a_distortion_that_a_temperature_cannot(full):
    weight = torch.diag(torch.tensor([0.3, 1.0, 2.0])) + full * 0.7 * torch.eye(3).roll(1, 0)
    log_probs, labels, truth = miscalibrated(4000, weight, torch.tensor([1.0, 0, -1]))
    calibrator = fit_affine(log_probs, labels, full, choose_prior_precision(log_probs, labels, full))
    assert (calibrator(log_probs).exp() - truth).abs().mean() < 0.015
    assert (Temperature(fit_temperature(log_probs, labels)[0])(log_probs).exp() - truth).abs().mean() > 0.05


@pytest.mark.parametrize("full", [False, True])
def test_with_few_rows_it_does_as_well_as_a_temperature(full):
    """On average over six splits, since cross-validation on a hundred rows is now and then misled."""
    new, *splits = (
        miscalibrated(rows, 0.7 * torch.eye(20), torch.zeros(20), seed)[:2]
        for seed, rows in enumerate([5000, *[100] * 6])
    )

    def excess(seen, precision):
        plain, affine = Temperature(fit_temperature(*seen)[0]), fit_affine(*seen, full, precision)
        return functional.nll_loss(affine(new[0]) - plain(new[0]), new[1]).item()

    assert np.mean([excess(seen, choose_prior_precision(*seen, full)) for seen in splits]) < 0.01
    assert excess(splits[0], 0.001) > 0.1
