"""The collector against a dense float64 oracle."""

import io

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import vector_to_parameters
from torch.profiler import ProfilerActivity, profile

from calib_lightning.posteriors import LowRankGaussian, SwagMoments, refresh_batchnorm


def two_layers():
    return nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))  # 9 weights


def collect(model, snapshots, moments=None, **options):
    moments = moments or SwagMoments(model, **options)
    for snapshot in torch.as_tensor(np.array(snapshots)):
        vector_to_parameters(snapshot.to(next(model.parameters()).dtype), model.parameters())
        moments.update()
    return moments


def oracle(snapshots, rank, batch_size):
    """Mean, variance and low-rank covariance from the definitions, with every observation in memory."""
    whole = len(snapshots) // batch_size * batch_size
    observations = np.asarray(snapshots, np.float64)[:whole].reshape(-1, batch_size, snapshots.shape[1]).mean(1)
    last = range(max(0, len(observations) - rank), len(observations))
    deviations = np.array([observations[i] - observations[: i + 1].mean(0) for i in last])
    return observations.mean(0), observations.var(0), deviations.T @ deviations / (len(deviations) - 1)


def fitted(moments):
    gaussian = LowRankGaussian.from_moments(moments.state_dict())
    rows = gaussian.deviations.double().numpy()
    return gaussian.mean.double().numpy(), gaussian.std.double().numpy() ** 2, rows.T @ rows / (len(rows) - 1)


def flat(weights):
    return torch.cat([value.flatten() for value in weights.values()]).double().numpy()


def correlated(count, seed=0):
    generator = np.random.default_rng(seed)
    return (generator.normal(size=(count, 1)) + 0.3 * generator.normal(size=(count, 9))).astype(np.float32)


@pytest.mark.parametrize("seed", range(12))
def test_moments_match_the_oracle(seed):
    rank, batch_size, count = np.random.default_rng(seed).integers([2, 1, 12], [9, 6, 60]).tolist()
    snapshots = correlated(count, seed)
    moments = collect(two_layers(), snapshots, rank=rank, batch_size=batch_size)
    assert moments.count == count // batch_size
    for ours, expected in zip(fitted(moments), oracle(snapshots, rank, batch_size), strict=True):
        np.testing.assert_allclose(ours, expected, atol=2e-6, rtol=1e-5)


@pytest.mark.parametrize("batch_size", [1, 3])
@pytest.mark.parametrize("diagonal_scale", [None, 2.0])
def test_draws_have_the_oracles_covariance_across_layers(batch_size, diagonal_scale):
    snapshots = correlated(40)
    moments = collect(two_layers(), snapshots, rank=5, batch_size=batch_size)
    mean, variance, low_rank = oracle(snapshots, 5, batch_size)
    expected = (diagonal_scale or 0.5) * np.diag(variance) + 0.5 * low_rank
    count = 6000
    draws = np.array([flat(draw) for draw in moments.samples(0.5, range(count), diagonal_scale)])

    error = np.sqrt((np.outer(expected.diagonal(), expected.diagonal()) + expected**2) / count)
    assert (np.abs(np.cov(draws.T) - expected) < 4.5 * error).all()
    assert (np.abs(draws.mean(0) - mean) < 4.5 * np.sqrt(expected.diagonal() / count)).all()
    # With a z₂ for each tensor this block would be zero, and the check above would see it.
    assert np.median(np.abs(expected / error)[:6, 6:]) > 6


@pytest.mark.parametrize("batch_size", [1, 10])
def test_large_weights_that_barely_move(batch_size):
    """So many snapshots that a float32 running mean would stop following the drift."""
    noise = np.random.default_rng(0).normal(size=(12_000, 9))
    snapshots = (100 + 0.01 * noise + np.linspace(-0.01, 0.01, len(noise))[:, None]).astype(np.float32)
    mean, variance, low_rank = fitted(collect(two_layers(), snapshots, batch_size=batch_size))
    expected = oracle(snapshots, 20, batch_size)
    np.testing.assert_allclose(mean, expected[0], rtol=0, atol=8e-6)  # One float32 step at 100.
    np.testing.assert_allclose(variance, expected[1], rtol=1e-3)
    np.testing.assert_allclose(low_rank, expected[2], atol=2e-3 * expected[2].max())


def test_snapshots_0_and_4_give_mean_2_and_deviation_2():
    moments = collect(nn.Linear(1, 1, bias=False), [[0.0], [4.0]], rank=0)
    draws = np.array([flat(draw) for draw in moments.samples(1, range(4000))])
    assert (draws.mean(), draws.std()) == pytest.approx((2, 2), abs=0.1)


def restarted(moments, model, **options):
    file = io.BytesIO()
    torch.save(moments.state_dict(), file)
    file.seek(0)
    again = SwagMoments(model, **options)
    again.load_state_dict(torch.load(file, weights_only=True))
    return again


def test_snapshots_1_2_6_with_a_restart():
    model = nn.Linear(1, 1, bias=False)
    moments = collect(model, [[6.0]], restarted(collect(model, [[1.0], [2.0]]), model))
    assert (moments.sample(0)["weight"].item(), moments.count) == (3, 3)


@pytest.mark.parametrize("cut", [0, 1, 3, 7, 17])
def test_a_restart_anywhere_changes_no_bit(cut):
    model, snapshots, options = two_layers(), correlated(25), {"rank": 4, "batch_size": 3}
    resumed = collect(model, snapshots[cut:], restarted(collect(model, snapshots[:cut], **options), model, **options))
    assert (flat(resumed.sample(seed=1)) == flat(collect(model, snapshots, **options).sample(seed=1))).all()


def test_unused_rows_are_not_saved():
    model = nn.Linear(100, 100)
    file = io.BytesIO()
    torch.save(collect(model, np.ones((2, 10_100)), rank=50).state_dict(), file)
    assert file.tell() < 5.2 * 10_100 * 4


@pytest.mark.parametrize("batch_size", [1, 2])
def test_an_update_allocates_nothing_and_changes_no_weight(batch_size):
    model = nn.Conv2d(32, 32, 3).to(memory_format=torch.channels_last)
    before = model.weight.clone()
    moments = SwagMoments(model, rank=2, batch_size=batch_size)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        for _ in range(6):
            moments.update()
    assert max(event.cpu_memory_usage for event in profiler.events()) < 100
    assert torch.equal(model.weight, before)
    assert torch.equal(moments.sample(0)["weight"], before)


def test_a_draw_depends_on_its_seed_alone():
    moments = collect(two_layers(), correlated(5))
    state = torch.get_rng_state()
    first = flat(moments.sample(seed=3))
    moments.sample(0)["0.weight"].zero_()  # A caller's copy, not the mean itself.
    assert (first == flat(moments.sample(seed=3))).all()
    assert (first != flat(moments.sample(seed=4))).all()
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(("dtype", "held"), [(torch.bfloat16, torch.float32), (torch.float64, torch.float64)])
def test_moments_are_float32_or_better(dtype, held):
    moments = collect(nn.Linear(1, 1, bias=False).to(dtype), [[256.0], [258.0]] * 2, batch_size=2)
    mean = moments.sample(0)["weight"]
    assert (mean.dtype, mean.item()) == (held, 257)  # bfloat16 has no 257.


def test_covered_parameters():
    model = nn.Sequential(*(nn.Linear(1, 1) for _ in range(11)))
    model[0].requires_grad_(False)

    def covered(patterns):
        moments = SwagMoments(model, parameters=patterns)
        moments.update()
        return list(moments.sample(0))

    assert covered(["1"]) == ["1.weight", "1.bias"]  # Not layer 10.
    assert covered("[89].bias") == ["8.bias", "9.bias"]
    assert len(covered(None)) == 20
    with pytest.raises(ValueError, match="no parameter matches 'head'"):
        covered(["1", "head"])


def test_misuse_is_named():
    model = two_layers()
    with pytest.raises(ValueError, match="no observation yet"):
        collect(model, correlated(2), batch_size=3).sample(0)
    with pytest.raises(ValueError, match="at least 2 observations"):
        collect(model, correlated(1)).sample()
    with pytest.raises(ValueError, match="not negative"):
        collect(model, correlated(3)).sample(-1)
    with pytest.raises(ValueError, match="rank must be"):
        SwagMoments(model, rank=1)
    with pytest.raises(ValueError, match="rank=20, not 5"):
        SwagMoments(model, rank=5).load_state_dict(SwagMoments(model).state_dict())
    with pytest.raises(ValueError, match="other parameters"):
        SwagMoments(model, parameters="0").load_state_dict(SwagMoments(model).state_dict())


def test_the_covariance_of_one_parameter():
    snapshots = correlated(30)
    gaussian = LowRankGaussian.from_moments(collect(two_layers(), snapshots, rank=6).state_dict())
    _, variance, low_rank = oracle(snapshots, 6, 1)
    np.testing.assert_allclose(gaussian.covariance("0.bias", 9), (np.diag(variance) + low_rank)[4:6, 4:6], rtol=1e-5)


@pytest.mark.parametrize(("sizes", "mean"), [((4, 4), 3), ((6, 2), 2.5)])
def test_batchnorm_refresh(sizes, mean):
    model = nn.Sequential(nn.Dropout(0.9), nn.BatchNorm1d(1, momentum=0.3))
    model[1].running_mean.fill_(50)
    statistics = refresh_batchnorm(model, [torch.full((sizes[0], 1), 2.0), torch.full((sizes[1], 1), 4.0)])
    assert model[1].running_mean.item() == statistics["1.running_mean"].item() == mean
    assert model[1].momentum == 0.3
    assert not any(module.training for module in model.modules())
