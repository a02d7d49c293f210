"""The mathematics of monitoring and adapting, against oracles and in simulations."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.optimize import linear_sum_assignment, minimize
from scipy.special import expit, softmax
from scipy.stats import chi2_contingency, ks_2samp
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

from calib_lightning import study
from calib_lightning.data import ArraySource, Images, Preprocessing
from calib_lightning.evaluation import InferenceSettings
from calib_lightning.metrics import class_set_thresholds, set_threshold
from calib_lightning.models import Network, find_batchnorm_folds, fold_batchnorm
from calib_lightning.monitoring import Reference, Sample, assess_shift, assessment
from calib_lightning.monitoring.accuracy import ValidationSummary, estimate_shares, transport_to_shares
from calib_lightning.monitoring.batchnorm import ClassMoments
from calib_lightning.monitoring.drift import PREDICTED_CLASSES, Histograms
from calib_lightning.monitoring.novelty import ClassGaussians, group_classes
from calib_lightning.monitoring.sample import APPEARANCE, measure_appearance
from calib_lightning.posteriors import refresh_batchnorm
from calib_lightning.predictors import Members, OnDiskMember, Predictor, max_logit_pnorm

PLAIN = InferenceSettings()


def calibrated(generator, count, shares, source=None, gap=2.0):
    """Exact posteriors under the `source` shares, for Gaussian classes that are drawn in these `shares`."""
    labels = generator.choice(len(shares), count, p=shares)
    points = gap * np.eye(len(shares))[labels] + generator.normal(size=(count, len(shares)))
    return softmax(gap * points + (0 if source is None else np.log(source)), axis=1), labels


def test_em_finds_the_likeliest_shares():
    source, true = np.array([0.5, 0.3, 0.2]), np.array([0.1, 0.2, 0.7])
    probs, _ = calibrated(np.random.default_rng(0), 4000, true, source)

    def loss(logits):
        return -np.log(probs / source @ softmax(logits)).sum() - source @ np.log(softmax(logits))

    found = estimate_shares(probs, source)
    np.testing.assert_allclose(found, softmax(minimize(loss, np.zeros(3)).x), atol=1e-4)
    np.testing.assert_allclose(found, true, atol=0.02)


@pytest.mark.parametrize("seed", range(3))
def test_transport_is_the_best_assignment(seed):
    probs, _ = calibrated(np.random.default_rng(seed), 200, [0.7, 0.1, 0.1, 0.1])
    places = np.repeat(range(4), [20, 60, 80, 40])
    rows, columns = linear_sum_assignment(probs[:, places], maximize=True)
    found = transport_to_shares(probs, np.bincount(places) / 200).mean()
    assert found == pytest.approx(probs[rows, places[columns]].mean(), abs=0.005) and found < probs.max(1).mean() - 0.2


def test_intervals_cover_the_accuracy_and_widen_where_the_estimators_disagree():
    generator, even, covered = np.random.default_rng(0), np.full(4, 0.25), []
    for _ in range(60):
        validated, (probs, labels) = (
            ValidationSummary.of(*calibrated(generator, 500, even)),
            calibrated(generator, 200, even),
        )
        estimate = validated.estimate(probs, even, probs.max(1), 200)
        covered.append(estimate.low <= (probs.argmax(1) == labels).mean() <= estimate.high)
    doubtful = validated.estimate(probs, even, probs.max(1) - 0.4, 200)
    assert np.mean(covered) >= 0.93 and estimate.high - estimate.low < 0.2 < 0.4 < doubtful.high - doubtful.low


def test_the_distance_is_mahalanobis_with_a_shrunk_covariance():
    torch.manual_seed(0)
    labels = torch.arange(400) % 3
    features = torch.randn(500, 6) @ torch.randn(6, 6) + 3 * torch.eye(6)[torch.arange(500) % 3]
    unit = (features / features.norm(dim=1, keepdim=True)).double()
    means = torch.stack([unit[:400][labels == label].mean(0) for label in range(3)])
    covariance = (unit[:400] - means[labels]).T.cov(correction=0)
    precision = (0.95 * covariance + 0.05 * covariance.trace() / 6 * torch.eye(6)).inverse()
    gaps = unit[400:, None] - means
    expected = torch.einsum("ngi,ij,ngj->ng", gaps, precision, gaps).amin(1) / 6
    found = ClassGaussians.fit(features[:400], labels, 64).distance(7 * features[400:])
    torch.testing.assert_close(found.double(), expected, rtol=0.02, atol=0)


def test_max_logit_pnorm():
    logits = torch.tensor([[[4.0, 0, -1]], [[2.0, 0, 1]]])  # Their centred mean is (2, −1, −1).
    assert [max_logit_pnorm(5 * logits + 3, p).item() for p in (1, 2)] == pytest.approx([-0.5, -2 / 6**0.5])


def test_blur_and_noise_move_the_detail_and_a_flat_image_is_finite():
    torch.manual_seed(0)
    smooth = nn.functional.interpolate(torch.rand(8, 3, 8, 8), 32, mode="bilinear")
    noisy, fine = smooth + 0.03 * torch.randn_like(smooth), APPEARANCE.index("fine detail")
    assert measure_appearance(noisy)[:, fine].min() > measure_appearance(smooth)[:, fine].max()
    assert measure_appearance(torch.zeros(2, 1, 1, 3)).tolist() == [[0] * 6] * 2


def scalars_of(generator, count, shares, shift=0.0):
    """The first depends on the class. The second has ties."""
    labels = generator.choice(3, count, p=shares)
    return {"a": generator.normal(labels + shift, 1), "b": generator.integers(4, size=count) * 1.0}, labels


def drift_of(generator, shares, shift=0.0, sizes=(300, 100)):
    (old, labels), (new, answers) = (
        scalars_of(generator, sizes[0], [1 / 3] * 3),
        scalars_of(generator, sizes[1], shares, shift),
    )
    histograms = Histograms.of(np.stack([*old.values()], 1), labels, labels, 3)
    return (
        histograms.test(new, answers, np.bincount(answers, minlength=3) / len(answers), 0.05),
        old,
        new,
        labels,
        answers,
    )


def test_the_p_values_are_those_of_the_textbook_tests():
    drift, old, new, labels, answers = drift_of(np.random.default_rng(1), [0.42, 0.33, 0.25], sizes=(1000, 300))
    exact = 3 * ks_2samp(old["a"], new["a"], method="asymp").pvalue
    assert exact <= drift.p_values["a"] < 4 * exact < 1
    table = [np.bincount(labels), np.bincount(answers)]
    assert drift.p_values[PREDICTED_CLASSES] == pytest.approx(3 * chi2_contingency(table).pvalue, abs=0.01)


def test_false_alarms_keep_their_rate_and_new_shares_are_told_from_new_images():
    generator = np.random.default_rng(0)
    assert np.mean([drift_of(generator, [1 / 3] * 3)[0].found for _ in range(300)]) <= 0.05
    shares = [drift_of(generator, [0.8, 0.2, 0])[0] for _ in range(40)]
    assert all(each.found for each in shares) and sum(bool(each.changed) for each in shares) <= 2
    images = [drift_of(generator, [1 / 3] * 3, shift=-1)[0] for _ in range(20)]
    assert all(each.changed[0] == "a" and each.above_median["a"] < 0.4 for each in images)


def test_sets_cover_a_rare_class_only_if_asked_to():
    generator, shares, pooled, own = np.random.default_rng(0), np.array([0.6, 0.35, 0.05]), [], []
    new, truth = calibrated(generator, 100_000, shares, shares)
    rare = np.log(new[truth == 2, 2])
    for _ in range(200):
        probs, labels = calibrated(generator, 1500, shares, shares)
        pooled.append((rare >= set_threshold(np.log(probs), labels, 0.9, 0.95).threshold).mean())
        own.append((rare >= class_set_thresholds(np.log(probs), labels, 0.9, 0.95)[2].threshold).mean())
    assert np.mean(pooled) < 0.7 and np.mean(np.array(own) < 0.9) <= 0.07 and np.mean(own) < 0.98


def test_no_group_of_classes_is_nearly_one_image():
    torch.manual_seed(0)
    labels = torch.tensor([0] * 20 + [1] * 20 + [2] + [4] * 20)
    features = torch.tensor([0.0, 10, 9, 0, 1])[labels, None] + 0.01 * torch.randn(61, 2)
    assert group_classes(features, labels, 5, 10).tolist() == [0, 1, 1, 0, 2]
    assert group_classes(features, labels, 5, 2).tolist() == [0, 1, 1, 0, 0]


def coloured(count, classes=range(4), seed=0):
    """Each class has a colour of its own, so BatchNorm's statistics depend much on the class shares."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.tensor(classes)[torch.randint(len(classes), (count,), generator=generator)]
    colours = 0.4 + 0.16 * torch.eye(4, 3)[labels] + 0.04 * torch.randn(count, 3, generator=generator)
    return (colours[..., None, None] + 0.1 * torch.randn(count, 3, 6, 6, generator=generator)).clamp(0, 1), labels


def as_images(pixels, labels, classes=4):
    source = ArraySource(labels.numpy(), [*map(str, range(classes))], (255 * pixels).round().byte().numpy())
    return Images(source, np.arange(len(labels)), Preprocessing(*pixels.shape[1:]), torch.device("cpu"), 1e9, 0)


def small_network(classes=4, width=8):
    layers = [
        nn.Conv2d(3, width, 3),
        nn.BatchNorm2d(width),
        nn.ReLU(),
        nn.Conv2d(width, width, 3),
        nn.BatchNorm2d(width),
    ]
    return Network(
        nn.Sequential(*layers, nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, classes)),
        [0.5],
        [0.2],
    )


@pytest.fixture(scope="module")
def trained():
    torch.manual_seed(0)
    network, (pixels, labels) = small_network(), coloured(1000)
    optimizer = torch.optim.Adam(network.parameters(), 0.03)
    for _ in range(60):
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(pixels), labels).backward()
        optimizer.step()
    refresh_batchnorm(network, [pixels])
    predictor, parts = Predictor(network), [as_images(*coloured(count, seed=count)) for count in (1000, 500, 99)]
    return predictor, Reference.fit(predictor, *parts, PLAIN)


def assessed(trained, pixels):
    return assess_shift(*trained, Sample.of(trained[0], [pixels], PLAIN), PLAIN)


def without_batchnorm(predictor, reference):
    return predictor, replace(reference, moments=replace(reference.moments, moments=torch.zeros(2, 4, 0)))


def accuracy(predictor, pixels, labels):
    return (predictor(pixels).argmax(1) == labels).float().mean().item()


def test_a_layer_gets_the_moments_that_clean_images_of_those_classes_would_give(trained):
    """Against variance = v₀ r and mean = μ − (μ_q − μ₀) √r, with r = v / v_q."""
    predictor, (clean, labels), new = trained[0], coloured(600), 0.5 * coloured(4000, [1, 2], seed=1)[0]
    shares, by_hand = torch.tensor([0, 0.5, 0.5, 0]), Predictor(trained[0].members[0])
    convolution, norm = by_hand.members[0].backbone[:2]
    inputs = [convolution((each - 0.5) / 0.2).double() for each in (clean[labels == 1], clean[labels == 2], new)]
    (m1, s1), (m2, s2), (mean, square) = ((x.mean((0, 2, 3)), x.square().mean((0, 2, 3))) for x in inputs)
    ratio = (square - mean**2) / ((s1 + s2) / 2 - ((m1 + m2) / 2) ** 2)
    norm.running_mean.copy_(mean - ((m1 + m2) / 2 - norm.running_mean) * ratio.sqrt())
    norm.running_var.mul_(ratio)

    adapted, settle = ClassMoments.fit(predictor, clean, labels, PLAIN).adapting(predictor, shares, depth=0.5)
    for batch in new.split(1500):
        adapted(batch)
    settle()
    torch.testing.assert_close(adapted(new[:50]).exp(), by_hand(new[:50]).exp(), atol=0.005, rtol=0)
    assert (predictor(new[:50]).exp() - by_hand(new[:50]).exp()).abs().max() > 0.5


@pytest.mark.parametrize("form", ["folded", "on disk"])
def test_a_member_adapts_alike_in_any_form(trained, form, tmp_path, monkeypatch):
    monkeypatch.setattr(assessment, "MOST_CLASS_SIGNAL", np.inf)
    (predictor, reference), pixels = trained, 0.6 * coloured(200, seed=2)[0]
    member = Predictor(predictor.members[0]).members[0]
    if form == "folded":
        member = fold_batchnorm(member, find_batchnorm_folds(member))
        assert not any(isinstance(each, nn.BatchNorm2d) for each in member.modules())
    else:
        member = OnDiskMember(
            small_network().eval(), {name: each.detach() for name, each in member.state_dict().items()}, tmp_path
        )
    other = assessed((Predictor(Members([member])), reference), pixels).adapted()
    torch.testing.assert_close(
        other(pixels).exp(), assessed(trained, pixels).adapted()(pixels).exp(), atol=0.01, rtol=0
    )


def test_adaptation_mends_a_corruption_and_the_estimate_sees_the_damage(trained, monkeypatch):
    monkeypatch.setattr(assessment, "MOST_CLASS_SIGNAL", np.inf)  # Or it would decline, since its classes are tints.
    pixels, labels = coloured(500, seed=3)
    tinted = pixels + torch.tensor([0.12, 0, 0])[:, None, None]
    found, before = assessed(trained, tinted), accuracy(trained[0], tinted, labels)
    assert found.changes[0] == "BatchNorm" and "prior" not in found.changes and "brightness" in found.drift.changed
    assert accuracy(found.adapted(), tinted, labels) > accuracy(trained[0], pixels, labels) - 0.02 > before + 0.2
    assert found.estimate().accuracy == pytest.approx(before, abs=0.05) and found.before.max(1).mean() > before + 0.2
    assert accuracy(trained[0], tinted, labels) == before


def test_it_declines_with_no_shift_and_moves_only_the_prior_for_new_shares(trained):
    assert (declined := assessed(trained, coloured(300, seed=4)[0])).changes == [] and "declined" in declined.sentence
    pixels, labels = coloured(300, [0, 3], seed=5)
    found, rival = assessed(trained, pixels), Predictor(trained[0].members[0])
    refresh_batchnorm(rival, [pixels])
    assert found.changes == ["prior"] and found.found_shares == pytest.approx([0.5, 0, 0, 0.5], abs=0.06)
    assert (
        accuracy(found.adapted(), pixels, labels)
        >= accuracy(trained[0], pixels, labels)
        > accuracy(rival, pixels, labels) + 0.1
    )


def test_with_no_batchnorm_the_temperature_brings_confidence_to_the_estimate(trained):
    pixels = coloured(400, seed=6)[0]
    found = assessed(without_batchnorm(*trained), pixels := pixels + 0.25 * torch.randn_like(pixels))
    assert found.changes == ["temperature"]
    assert found.adapted()(pixels).exp().amax(1).mean().item() == pytest.approx(found.estimate().accuracy, abs=1e-4)


def test_unknown_keeps_its_rate_on_average(trained):
    generator, reference = torch.Generator().manual_seed(0), trained[1]
    holdouts = (replace(reference, known=torch.rand(50, generator=generator).sort().values) for _ in range(2000))
    assert np.mean([1 - each.unknown_threshold(0.05) for each in holdouts]) == pytest.approx(2 / 51, abs=0.002)
    assert reference.unknown_threshold(0.009) is None and reference.unknown_threshold(0.01) == reference.known.max()


def test_the_statistics_stay_small_with_many_classes_and_members():
    torch.manual_seed(0)
    predictor, labels = Predictor([small_network(400, 64) for _ in range(12)]), torch.arange(2000) % 400
    images = as_images(torch.rand(2000, 3, 5, 5), labels, 400)
    state = Reference.fit(predictor, images, images.first(450), images.first(0), PLAIN).state()
    assert sum(each.nbytes for each in state.values()) < 1e6 and 20 < state["groups"].max() < 399
    assert [name for name, each in state.items() if {450, 2000} & set(each.shape)] == ["known"]


def test_damage_that_looks_like_one_class_gets_no_estimate_and_moves_no_prior(trained):
    pixels, labels = coloured(300, seed=7)
    tint = coloured(300, [0], seed=8)[0].mean((2, 3), keepdim=True)
    ruined = 0.2 * (pixels - pixels.mean((2, 3), keepdim=True)) + tint
    for predictor, reference in (trained, without_batchnorm(*trained)):
        found = assessed((predictor, reference), ruined)
        assert found.found_shares[0] > 0.9 and accuracy(predictor, ruined, labels) < 0.4
        assert found.estimate() is None and "confidently wrong" in found.doubt and set(found.changes) <= {"temperature"}


def test_a_prior_that_is_moved_for_changed_images_is_hedged(trained, monkeypatch):
    monkeypatch.setattr(assessment, "MOST_CLASS_SIGNAL", np.inf)
    pixels = coloured(300, [0], seed=7)[0]
    found = assessed(trained, pixels)
    found = replace(found, drift=replace(found.drift, beyond_shares={"brightness": 0.0}))
    assert found.shares[0] > 0.9 and "can mimic" in found.sentence and found.adapted()(pixels).exp().min() > 0.01


@pytest.mark.parametrize("classes", [[0], [2], [0, 1]])
def test_adaptation_does_not_erase_the_classes_of_a_network_whose_first_layer_tells_them(trained, classes):
    pixels, labels = coloured(200, classes, seed=9)
    noisy = (pixels + 0.08 * torch.randn(pixels.shape, generator=torch.Generator().manual_seed(0))).clamp(0, 1)
    found = assessed(trained, noisy)
    assert found.drift.changed and "BatchNorm" not in found.changes
    assert accuracy(found.adapted(), noisy, labels) >= accuracy(trained[0], noisy, labels) > 0.8


@pytest.mark.parametrize("epochs", [3, 4])
def test_adaptation_does_not_drive_a_weak_model_to_one_class(epochs):
    digits = load_digits()
    pixels = torch.tensor(digits.images[:, None] / 20).float().repeat_interleave(2, 2).repeat_interleave(2, 3)
    labels, untested = torch.tensor(digits.target), ["corruption=none", "attack=none", "report.figures=false"]
    settings = ["method=sgd", "model.widths=[8,16]", f"trainer.max_epochs={epochs}", "report.resamples=0", *untested]
    bundle = study(*settings, data=TensorDataset(pixels[600:], labels[600:])).bundle()
    assert bundle.reference.validated.accuracy < 0.7
    for changed in (0.5 * pixels[:600], 0.85 * pixels[:600], 1.2 * pixels[:600]):
        before = accuracy(bundle, changed, labels[:600])
        assert accuracy(bundle.adapted(changed), changed, labels[:600]) >= before - 0.03


def test_blank_frames_get_no_estimate(trained):
    for level in (0, 0.4, 1):
        assert assessed(trained, torch.full((100, 3, 6, 6), float(level))).estimate() is None


def test_one_easy_class_does_not_lift_the_estimate_above_validation(trained):
    predictor, reference = trained
    weak = replace(reference, validated=replace(reference.validated, accuracy=0.7, confidence=0.7, threshold=0.6))
    estimate = assessed((predictor, weak), coloured(200, [1], seed=10)[0]).estimate()
    assert min(estimate.estimators.values()) > 0.85 and estimate.low < estimate.accuracy == 0.7 < estimate.high


def test_frames_of_one_scene_and_images_of_one_group_count_once(trained):
    """Ten frames a scene, with no shift: counted singly, most of these batches would raise the alarm."""
    generator, alarms = torch.Generator().manual_seed(0), []
    for seed in range(100, 140):
        frames = coloured(30, seed=seed)[0].repeat_interleave(10, 0)
        found = assessed(trained, frames + 0.001 * torch.randn(frames.shape, generator=generator))
        alarms.append(found.drift.found)
        assert found.independent == 30
    assert np.mean(alarms) <= 0.1
    grouped = Sample.of(trained[0], [coloured(100)[0]], PLAIN, np.arange(100) % 20)
    found = assess_shift(*trained, grouped, PLAIN)
    assert found.independent == 20 and found.estimate() is None


def test_a_weak_model_gets_the_shares_of_the_labels():
    """Its probabilities are those for even classes, so their mean is far from the true shares."""
    generator = np.random.default_rng(0)

    def draw(share):
        labels = (generator.random(20_000) < share).astype(int)
        second = expit(generator.normal(labels - 0.5))
        return np.stack([1 - second, second], 1), labels

    probs, labels = draw(0.23)
    validated = ValidationSummary.of(probs, labels)
    assert probs[:, 1].mean() > 0.42 and validated.shares[1] == pytest.approx(labels.mean(), abs=1e-4)
    assert validated.prior == pytest.approx([0.5, 0.5], abs=0.02)
    for share in (0.23, 0.6):
        assert validated.shares_in(draw(share)[0])[1] == pytest.approx(share, abs=0.03)
