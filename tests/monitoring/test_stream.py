"""The stream's alarm and the interval from labels, against their definitions and by simulation."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy.stats import binom, hypergeom, norm

from calib_lightning.monitoring import Batch, History, Tally
from calib_lightning.monitoring.drift import Histograms
from calib_lightning.monitoring.labels import accuracy_interval
from calib_lightning.monitoring.stream import _TILTS, _highest_shares, run_stream_test

SHARES = np.array([0.6, 0.37, 0.03])


def draw(generator, size, shift=0.0, shares=SHARES):
    return generator.normal(size=(size, 2)) + np.array([0, shift]), generator.choice(3, size, p=shares)


def reference_of(generator, size):
    scalars, answers = draw(generator, size)
    return Histograms.of(scalars, answers, answers, 3)


def tally(reference, scalars, answers):
    return Tally.of(reference, dict(zip("ab", scalars.T, strict=True)), answers)


def test_the_evidence_is_a_mixture_of_likelihood_ratios_over_every_start():
    generator = np.random.default_rng(0)
    reference = reference_of(generator, 400)
    tallies = [tally(reference, *draw(generator, 20, shift)) for shift in (0, 0, 1, 1)]
    shares = _highest_shares(reference, 0.025)[:, None]
    tilted = shares * np.exp(_TILTS) / (1 - shares + shares * np.exp(_TILTS))
    ratios = []
    for counts in (batch.events()[:, None] for batch in tallies):
        with np.errstate(invalid="ignore"):
            ratio = binom.pmf(counts, 20, tilted) / binom.pmf(counts, 20, shares)
        ratios.append(np.where(shares < 1, ratio, np.exp(_TILTS * (counts - 20))))  # Its limit at a share of 1.
    expected = [
        sum(np.prod(ratios[start:end], axis=0).mean() / ((start + 1) * (start + 2)) for start in range(end))
        for end in range(1, 5)
    ]
    np.testing.assert_allclose(np.exp(run_stream_test(reference, tallies, 0.05).log_evidence), expected, rtol=1e-6)


def test_the_bounds_fail_no_more_often_than_allowed():
    generator = np.random.default_rng(1)
    failures = []
    for _ in range(500):
        reference = reference_of(generator, 100)
        shares = np.r_[norm.cdf(reference.edges[:, 3::4]).ravel(), SHARES]
        failures.append((np.r_[shares, 1 - shares] > _highest_shares(reference, 0.2)).any())
    assert 0.02 < np.mean(failures) <= 0.2


@pytest.mark.slow
@pytest.mark.parametrize("size", [50, 2000])
def test_long_clean_streams_seldom_raise_the_alarm(size):
    """Each has far more images than its reference, whose error a test with no bounds would find every time."""
    generator = np.random.default_rng(2)
    alarms = []
    for _ in range(100):
        reference = reference_of(generator, size)
        tallies = [tally(reference, *draw(generator, 500)) for _ in range(60)]
        alarms.append(run_stream_test(reference, tallies, 0.2).alarm_index is not None)
    assert np.mean(alarms) <= 0.2


@pytest.mark.slow
@pytest.mark.parametrize("recurs", ["file", "group"])
def test_what_recurs_counts_once(recurs):
    generator = np.random.default_rng(3)
    alarms = []
    for _ in range(40):
        reference = reference_of(generator, 2000)
        scalars, answers = draw(generator, 60)
        history = History()
        unaware = []
        for index in range(30):
            units = generator.permutation(60)[:30]
            images = SimpleNamespace(contents=units, groups=None)
            if recurs == "group":
                images = SimpleNamespace(contents=np.arange(30) + 30 * index, groups=list(map(str, units)))
            is_new, first_seen = history.find_new(str(index), images)
            new = tally(reference, scalars[units[is_new]], answers[units[is_new]])
            history.batches[str(index)] = Batch("", first_seen=first_seen, tally=new)
            unaware.append(tally(reference, scalars[units], answers[units]))
        ours = [batch.tally for batch in history.batches.values()]
        assert sum(batch.images for batch in ours) == 60
        alarms.append([run_stream_test(reference, stream, 0.05).alarm_index is not None for stream in (ours, unaware)])
    ours, unaware = np.mean(alarms, axis=0)
    assert ours <= 0.05 and unaware > 0.3


@pytest.mark.parametrize(
    ("shift", "change"),
    [({"shift": 0.3}, "b is higher"), ({"shift": -0.3}, "b is lower"), ({"shares": [0.55, 0.35, 0.1]}, "classes")],
)
def test_a_late_shift_is_found_and_named_and_the_alarm_stays(shift, change):
    generator = np.random.default_rng(4)
    reference = reference_of(generator, 2000)
    stages = [{}] * 200 + [shift] * 60 + [{}] * 200
    tallies = [tally(reference, *draw(generator, 50, **stage)) for stage in stages]
    test = run_stream_test(reference, [None, *tallies], 0.05)
    assert 200 < test.alarm_index <= 260 and change in test.change


@pytest.mark.parametrize(("images", "labelled"), [(100, 1), (40, 25), (200, 30)])
def test_the_interval_from_labels_covers_every_accuracy(images, labelled):
    outcomes = np.arange(labelled + 1)
    low, high = np.array([accuracy_interval(right, labelled, images) for right in outcomes]).T
    coverage = [
        hypergeom.pmf(outcomes, images, total, labelled)[(low <= total / images) & (total / images <= high)].sum()
        for total in range(images + 1)
    ]
    assert 0.95 <= min(coverage) < 0.99


def test_the_interval_closes_when_every_image_is_labelled():
    assert accuracy_interval(45, 50, 50) == (0.9, 0.9)
