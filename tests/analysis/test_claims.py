"""Each interval covers and each claim holds its level. experiments/claims_simulation.py runs these with more trials."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import TINY, TRAINING, job_in, request, stored
from on_a_device import tiny_dinov2
from scipy.stats import fisher_exact

from calib_lightning import load
from calib_lightning.analysis.advice import advise
from calib_lightning.analysis.guarantees import fit_guarantees, lowest_risk
from calib_lightning.data import to_unit
from calib_lightning.metrics import lower_rate_p_value, probably_mislabelled
from calib_lightning.predictors import CALIBRATORS, Calibration
from calib_lightning.runs import CLEAN, HOLDOUT, VALIDATION
from experiments import claims_simulation as simulation
from experiments.claims_simulation import MODEL, SEPARATIONS, SETTINGS, draw, study


@pytest.fixture(autouse=True)
def _a_smaller_population(monkeypatch):
    monkeypatch.setattr(simulation, "POPULATION", 50_000)


@pytest.mark.slow
@pytest.mark.parametrize("case", [(20, 0.99), (100, 0.95), (100, 0.95, None, 2.0), (200, 0.8, 5)])
def test_intervals_cover(case):
    shares = pd.Series(simulation.coverage(80, *case)).drop("no NLL interval").dropna()
    assert shares.min() >= 0.85, shares  # 90%, less the error of 80 trials.


@pytest.mark.slow
def test_claims_hold_their_levels():
    rates = dict(simulation.claims(60))
    most = {"No threshold": 0.2, "is flagged": 0.001}
    assert not {
        claim: rate for claim, rate in rates.items() if rate > next((v for k, v in most.items() if k in claim), 0.1)
    }


def test_two_rates_are_compared_by_fishers_exact_test():
    generator = np.random.default_rng(0)
    for _ in range(20):
        one, other = (generator.random(generator.integers(1, 80)) < generator.random() for _ in range(2))
        table = [[each.sum(), (~each).sum()] for each in (one, other)]
        assert lower_rate_p_value(one, None, other, None) == pytest.approx(fisher_exact(table, "less").pvalue)


def test_planted_label_errors_are_flagged():
    log_probs, labels = draw(np.random.default_rng(0), 3000, SEPARATIONS[0.99])
    labels[:30] = (labels[:30] + 1) % 10
    flagged = probably_mislabelled(log_probs, labels)
    assert flagged[:30].mean() > 0.3 and flagged[30:].sum() <= 3


def records_of(test_separation, separation=SEPARATIONS[0.95], rows=1000):
    generator = np.random.default_rng(0)
    parts = {each: draw(generator, rows, separation) for each in (VALIDATION, HOLDOUT)}
    return study(parts | {CLEAN: draw(generator, 1000, test_separation)})


@pytest.mark.parametrize(
    ("records", "expected"),
    [
        (records_of(SEPARATIONS[0.95]), "ship"),
        (records_of(SEPARATIONS[0.8]), "do_not_ship"),  # The test images refute the guarantee.
        (records_of(SEPARATIONS[0.95], rows=30), "not_yet"),
    ],
)
def test_the_advice_follows_the_guarantee(records, expected):
    guarantee = fit_guarantees(records, SETTINGS)["sgd"]
    assert advise(records, MODEL, guarantee, SETTINGS).advice == expected
    assert (guarantee.stored(SETTINGS).threshold is not None) == (expected == "ship")


def test_the_lowest_risk_is_the_first_that_gets_a_threshold():
    records = records_of(SEPARATIONS[0.95], rows=30)
    lowest = lowest_risk(records, MODEL, SETTINGS)
    found = (
        fit_guarantees(records, SETTINGS.model_copy(update={"risk": risk}))["sgd"] for risk in (lowest - 0.01, lowest)
    )
    assert [each.threshold is not None for each in found] == [False, True]


def test_a_model_that_loses_to_a_constant_is_not_to_be_shipped_and_gets_no_next_step(calib, capsys):
    generator = np.random.default_rng(0)
    pd.DataFrame(
        {"label": (generator.random(400) < 0.25).astype(int), "prob_1": generator.uniform(0.05, 0.95, 400)}
    ).to_csv("p.csv", index=False)
    calib("task=score", "file=p.csv", "out=run", "report.resamples=20")
    summary, printed = json.loads(Path("run/summary.json").read_text()), capsys.readouterr().out
    assert summary["advice"] == "do_not_ship" and summary["constant"]["accuracy"] == pytest.approx(0.75, abs=0.05)
    assert "Do not ship it" in printed and "calib task=" not in printed


def test_a_weak_model_is_not_told_that_it_makes_too_few_mistakes():
    log_probs, labels = draw(np.random.default_rng(0), 100, 0.25, sharpening=0.2)
    fitted = Calibration.fit(CALIBRATORS["temperature"], torch.from_numpy(log_probs), torch.from_numpy(labels))
    assert "too near to guessing" in fitted.warnings[0]


def test_defaults_follow_what_the_manual_advises(tmp_path):
    assert request("method=binary_evidential").method.correct_evidence_weight == 1
    for settings, expected in (([], False), (["training.augmix=true"], True), (["training.prime=0.5"], True)):
        method, job = job_in(tmp_path, "method=swa", "model.widths=[4]", *settings)
        assert method.settings_of(job, "swa").get("batchnorm_augment", False) == expected


@pytest.mark.slow
def test_a_sweep_gives_no_advice_and_one_seed_is_never_beyond_noise(calib, capsys):
    calib("-m", *TINY, "method=sgd", "method.calibrators=[]", "optimizer.lr=0.0001,0.1", "out=sweep")
    assert "ship" not in capsys.readouterr().out.replace(str(Path.cwd()), "")
    calib("task=report", "runs=sweep", "report.resamples=50", "report.baseline='sgd (optimizer.lr=0.1)'")
    rows, page = (
        pd.read_csv("sweep/comparison.csv").dropna(subset="nll_difference_low"),
        Path("sweep/report.html").read_text(),
    )
    assert ((rows["nll_difference_low"] > 0) | (rows["nll_difference_high"] < 0)).any()
    assert "beyond noise" not in page and ") *" not in page


GUARANTEED = [*TINY, "method=sgd", "data.limit_train=600", "data.holdout=0.3", "abstention.risk=0.4", "out=run"]


def test_a_bundle_has_its_threshold_before_the_attacks_begin(calib, monkeypatch):
    def stop_at_the_first(predictors, plan, records):
        if plan.attacks:
            raise SystemExit

    monkeypatch.setattr("calib_lightning.evaluation.recording.record_attacks", stop_at_the_first)
    with pytest.raises(SystemExit):
        calib(*GUARANTEED, "attack=fgsm")
    assert load("run/bundles/sgd").abstention.threshold is not None and not Path("run/results.csv").exists()


def test_a_risk_that_is_typed_for_a_report_stays(calib):
    calib(*GUARANTEED)
    calib("task=report", "runs=run", "abstention.risk=0.45")
    calib("task=report", "runs=run")
    assert load("run/bundles/sgd").abstention.risk == 0.45
    assert set(pd.read_csv("run/abstention.csv")["promised_risk"]) == {0.45}


def test_thresholds_are_fitted_in_the_precision_that_is_served(calib):
    calib(*GUARANTEED, "speed.eval_precision=bf16-mixed")
    _, job = job_in(Path("run"), *GUARANTEED)
    bundle = load("run/bundles/sgd")
    for condition, images, is_exact in ((HOLDOUT, job.splits.holdout, True), (CLEAN, job.splits.test, False)):
        served = bundle(to_unit(images.at_once())).numpy()
        assert np.allclose(stored(Path("run"), "sgd", condition).log_probs, served, atol=1e-4) == is_exact


@pytest.mark.parametrize(
    ("settings", "rate", "factor"),
    [
        ([], 0.05, 1),
        (["method=adam"], 1e-3, 1),
        (["model=timm", "model.name=resnet18"], 1e-3, 10),
        (["model=timm", "model.name=resnet18", "model.pretrained=false"], 0.05, 1),
        (["model=vit", "model.pretrained=false"], 0.05, 1),
        (["model=transformers", "model.name=x", "model.finetune=lora", "optimizer=adam"], 1e-4, 10),
        (["model=transformers", "model.name=x", "model.finetune=head"], 5e-3, 1),
        (["model=custom", "model._target_=x.y", "model.weights=w.pt"], 1e-3, 10),
        (["model=timm", "model.name=resnet18", "optimizer.lr=0.02"], 0.02, 1),
    ],
)
def test_pretrained_weights_get_rates_for_fine_tuning(settings, rate, factor):
    optimizer = request(*settings).optimizer
    assert (optimizer.lr, optimizer.head_lr_factor) == (rate, factor)


def test_a_run_that_was_fine_tuned_at_the_earlier_rate_goes_on(calib, capsys):
    study = [*TRAINING, "method=sgd", *tiny_dinov2(Path("dinov2")), "trainer.max_epochs=1", "task=train", "out=run"]
    calib(*study, "optimizer.lr=0.05")
    config = Path("run/config.yaml")
    config.write_text(config.read_text().replace("format: 3", "format: 2"))
    calib(*study)
    assert "optimizer.lr=0.05 optimizer.head_lr_factor=1" in " ".join(capsys.readouterr().err.split())
