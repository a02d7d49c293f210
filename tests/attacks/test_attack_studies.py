"""Attacks, adversarial training and saliency in a study."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from helpers import SWAGBM, TINY, request, results

from calib_lightning.analysis import budget_label
from calib_lightning.analysis.worst_case import attack_columns, attack_warnings, worst_cases
from calib_lightning.attacks import Pgd
from calib_lightning.attacks.attack import Attack
from calib_lightning.runs import Condition, Record, RunFolder

STUDY = [*SWAGBM, "method.predictors=[sgd,swagbm]", "trainer.max_epochs=12", "report.resamples=0"]
THREATS = "attack.threats=[white_box,transfer,one_member,fresh_draws]"


@pytest.fixture(scope="module")
def attacked(calib, tmp_path_factory):
    folder = tmp_path_factory.mktemp("attacked") / "run"
    calib(*STUDY, "attack=quick", "attack.budgets=[0,8/255]", THREATS, f"out={folder}")
    return folder


@pytest.fixture
def run(attacked, tmp_path):
    return shutil.copytree(attacked, tmp_path / "run")


def load(folder, name, **condition):
    records = RunFolder(folder).records
    return records.load(next(p for p in records.predictors() if p.name == name), Condition(**condition))


def test_threat_models(attacked):
    table = results(attacked)
    pgd = table.query("attack == 'pgd' and epsilon > 0").set_index(["predictor", "threat"])
    assert list(pgd.loc["sgd"].index) == ["white_box"]
    assert set(pgd.loc["swagbm"].index) == {"white_box", "transfer", "one_member", "fresh_draws"}
    assert pgd.nll["swagbm"].nunique() == 4 and pgd.nll["swagbm"].idxmax() == "white_box"
    assert (pgd.accuracy < pgd.clean_accuracy).all()
    worst = table.query("attack == 'worst_linf' and epsilon > 0").set_index("predictor").accuracy
    rivals = table.query("epsilon > 0 and threat != 'fresh_draws'").groupby("predictor").accuracy.min()
    assert (worst == rivals[worst.index]).all() and len(worst) == 4


def test_budget_zero_is_the_clean_result(attacked):
    table = results(attacked).query("epsilon == 0 and threat != 'fresh_draws'")
    assert (table.groupby("predictor").size() >= 4).all()
    assert (table.groupby("predictor").accuracy.nunique() == 1).all()
    assert table.groupby("predictor").nll.std().max() < 1e-5


def test_a_temperature_adds_no_robustness(attacked):
    for name, threat in (("sgd", "white_box"), ("swagbm", "white_box"), ("swagbm", "fresh_draws")):
        condition = {"attack": "pgd", "epsilon": 8 / 255, "threat": threat, "steps": 10}
        plain, scaled = (load(attacked, name + suffix, **condition) for suffix in ("", "+temperature"))
        assert ((plain.log_probs.argmax(1) == plain.labels) == (scaled.log_probs.argmax(1) == plain.labels)).all()
        assert plain.extras["distance"].max() == pytest.approx(8 / 255, rel=1e-4)


def test_an_interrupted_attack_goes_on(calib, run, attacked, monkeypatch):
    (lost,) = run.glob("records/swagbm-*/pgd-0.03*-one_member-*.safetensors")
    lost.unlink()
    calls, real = [], Pgd._craft
    monkeypatch.setattr(
        Pgd, "_craft", lambda self, model, *rest: calls.append(len(model.model.members)) or real(self, model, *rest)
    )
    calib("task=evaluate", f"run={run}", "report.resamples=0")
    assert calls == [1]
    assert results(run).equals(results(attacked))


def test_carlini_wagner_succeeds_only_within_its_budget(calib, run):
    options = "attack.cw.steps=30", "attack.cw.searches=2", "attack.budgets=[0.3,50]", "attack.limit=20"
    calib("task=evaluate", f"run={run}", "attack=cw", *options, "method.predictors=[sgd]", "report.resamples=0")
    for budget in (0.3, 50.0):
        record = load(run, "sgd", attack="cw", epsilon=budget, threat="white_box", steps=60)
        right, was_right = (
            each.argmax(1) == record.labels for each in (record.log_probs, record.extras["clean_log_probs"])
        )
        assert (right == (was_right & (record.extras["smallest_distance"] > budget))).all()
        assert record.extras["distance"].max() <= budget
    tight, loose = results(run).query("attack == 'cw' and predictor == 'sgd'").itertuples()
    assert tight.success_rate < loose.success_rate and tight.median_distance == loose.median_distance > 0


def test_transfer_from_another_run(calib, refusal, run):
    options = "attack=fgsm", "attack.budgets=8/255", "attack.threats=[transfer]", "attack.transfer_from=other"
    calib(*TINY, "task=train", "method=adam", "model.widths=[5]", "out=other")
    calib("task=evaluate", f"run={run}", *options, "report.resamples=0")
    rows = results(run).query("threat.str.startswith('transfer_')")
    assert len(rows) == 4 and (rows.nll > results(run).query("attack == 'none'").nll.to_numpy()).all()
    calib(*TINY, "task=train", "method=adam", "data.image_size=16", "out=small")
    assert "another image size" in refusal("task=evaluate", f"run={run}", "attack.transfer_from=small")


@pytest.mark.slow
def test_adversarial_training_makes_swagbm_robust(calib, tmp_path):
    options = *STUDY, "data.limit_train=500", "model.widths=[12,24]", "data.image_size=16", "data.shift=0"
    options += (
        "attack=pgd",
        "attack.pgd.steps=10",
        "attack.budgets=0.1",
        "method.calibrators=[]",
        "trainer.max_epochs=8",
    )
    calib(*options, "out=plain")
    calib(*options, "training.pgd_budget=0.1", "training.pgd_steps=2", "out=robust")
    plain, robust = (
        results(tmp_path / name).query("attack == 'pgd'").accuracy.to_numpy() for name in ("plain", "robust")
    )
    assert (robust > plain + 0.25).all()


@pytest.mark.slow
def test_explain(calib, refusal, run):
    calib("task=explain", f"run={run}", "explain.images=2", "report.resamples=0", figures="built")
    records = RunFolder(run).records
    arrays = records.saliency(next(p for p in records.predictors() if p.name == "swagbm"))
    assert arrays["members"].shape == (2, 2, 3, 32, 32)
    np.testing.assert_allclose(arrays["mean"], arrays["members"].mean(2), atol=1e-6)
    np.testing.assert_allclose(arrays["std"], arrays["members"].std(2), atol=1e-6)
    assert np.abs(np.diff(arrays["pixels"], axis=0)).max() == pytest.approx(4 / 255, rel=1e-4)
    assert (run / "figures/saliency_swagbm.png").exists()
    assert "explain.layer=conv9" in refusal("task=explain", f"run={run}", "explain.layer=conv9")
    assert "is not one of" in refusal("task=explain", f"run={run}", "explain.predictor=laplace")


def record(right, zero_gradient=False, **condition):
    """Of two classes. `right` is each image's probability of its label, or how many of 100 are right."""
    right = np.where(np.arange(100) < right, 0.9, 0.1) if np.isscalar(right) else np.array(right)
    log_probs, rows = np.log(np.stack([right, 1 - right], 1)), np.arange(len(right))
    extras = {"zero_gradient": np.full(len(rows), zero_gradient), "clean_log_probs": np.log([[0.9, 0.1]] * len(rows))}
    condition = Condition(**{"attack": "pgd", "epsilon": 0.1, "threat": "white_box", "steps": 50} | condition)
    return Record(condition, "", rows, 0 * rows, log_probs, {}, {"norm": "linf"}, extras)


def test_the_worst_case_is_taken_image_by_image():
    records = [
        record([0.9, 0.2, 0.7, 0.1]),
        record([0.4, 0.6, 0.6], attack="fgsm"),
        record([0.01] * 3, threat="fresh_draws"),
    ]
    (worst,) = worst_cases([*records, record([0.01] * 3, epsilon=0.2)], {0.1})
    assert np.exp(worst.log_probs[:, 0]) == pytest.approx([0.4, 0.2, 0.6])
    assert attack_columns(worst) == pytest.approx({"clean_accuracy": 1, "success_rate": 2 / 3})


def test_the_median_distance_counts_failures():
    found = record([0.1, 0.1, 0.9, 0.9, 0.1])
    found = replace(found, extras=found.extras | {"smallest_distance": np.array([1, 2, np.inf, np.inf, 3])})
    assert attack_columns(found)["median_distance"] == 3


@pytest.mark.parametrize(
    ("other", "warning"),
    [
        (record(60, epsilon=0.2), "accuracy rises with the budget"),
        (record(40, attack="fgsm", steps=1), "one step is stronger than many"),
        (record(40, threat="transfer"), "transfer is stronger than white-box"),
        (record(40, threat="one_member"), "one member is stronger than white-box"),
        (record(40, True, epsilon=0.2), "gradients vanish"),
        (record(0, True, epsilon=0.2), None),
        (record(51, epsilon=0.2), None),
        (record(60, attack="fgsm", steps=1), None),
        (record(60, threat="transfer"), None),
    ],
)
def test_signs_of_a_weak_evaluation(other, warning):
    warnings = list(attack_warnings([record(50), other]))
    assert [text[: len(warning)] for text in warnings] == ([warning] if warning else [])


def test_a_warning_reaches_the_page(calib, run):
    records = RunFolder(run).records
    baseline = next(p for p in records.predictors() if p.name == "sgd")
    unharmed = load(run, "sgd", attack="pgd", threat="white_box", steps=10)
    records.save(baseline, replace(unharmed, condition=replace(unharmed.condition, epsilon=16 / 255)))
    calib("task=report", f"runs={run}", "report.resamples=0")
    assert "sgd: accuracy rises with the budget (PGD-10, white-box, 16/255)" in (run / "report.html").read_text()


@pytest.mark.parametrize(
    ("attack", "calibrator", "attacks"),
    [("fgsm", "temperature", 1), ("fgsm", "vector", 2), ("confidence", "temperature", 2)],
)
def test_only_a_variant_that_changes_the_aim_gets_an_attack_of_its_own(calib, monkeypatch, attack, calibrator, attacks):
    calls, real = [], Attack.craft
    monkeypatch.setattr(Attack, "craft", lambda self, model, *rest: calls.append(model) or real(self, model, *rest))
    settings = [f"attack={attack}", "attack.budgets=2/255", "attack.limit=4", f"method.calibrators=[{calibrator}]"]
    calib(*TINY, "method=sgd", "trainer.max_epochs=1", *settings, "report.resamples=0")
    assert len(calls) == attacks


@pytest.mark.parametrize(("typed", "value"), [("8/255", 8 / 255), ("0.5/255", 0.5 / 255), ("0.1", 0.1)])
def test_a_budget_is_read_and_shown_as_it_is_typed(typed, value):
    assert request(f"attack.budgets={typed}").attack.budgets == [value]
    assert budget_label(value) == typed
