"""`data.folds`: every image is answered once, by a model that was neither trained nor tuned on it."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import TINY, TRAINING, job_in, results, stored, write_table
from on_a_device import tiny_dinov2

from calib_lightning import UserError, load
from calib_lightning.data import to_unit
from calib_lightning.data.folds import Folds
from calib_lightning.models import FrozenBackbone
from calib_lightning.predictors import CALIBRATORS, Calibration
from calib_lightning.runs import Condition, RunFolder

ALL_IMAGES = ["data.limit_train=null", "data.limit_test=null", "data.shift=0", "data.folds=3"]
SHIFTED = ["corruption=fog", "corruption.severities=2", "attack=fgsm", "attack.budgets=[4/255]", "attack.limit=20"]


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    folder = tmp_path_factory.mktemp("folds")
    write_table(folder, 270, noise=45)
    return ["data=csv", f"data.root={folder / 'labels.csv'}", *ALL_IMAGES]


@pytest.fixture(scope="module")
def run(table, calib, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    calib(*TINY, *table, "method=sgd", *SHIFTED, "abstention.risk=0.2", f"out={folder}", figures="built")
    return folder


@pytest.mark.parametrize("seed", range(8))
def test_folds_are_stratified_and_divide_no_group(table, tmp_path, seed):
    count = 2 + seed % 4
    splits = job_in(tmp_path, *TINY, *table, f"data.folds={count}", f"data.split_seed={seed}")[1].splits
    folds = [splits.of_fold(fold) for fold in range(count)]
    assert sorted(row for fold in folds for row in fold.test.rows) == list(range(270))
    for fold in folds:
        parts = [set(images.groups) for images in (fold.train, fold.validation, fold.test)]
        assert sum(map(len, parts)) == len(set.union(*parts)) == 90
        assert np.abs(np.bincount(fold.test.labels) - 90 / count).max() <= 6  # Two groups.
        assert not set(fold.train.rows) & set(splits.untrained.rows)


def test_a_class_that_one_fold_would_never_see_is_refused(table, tmp_path):
    images = job_in(tmp_path, *TINY, *table)[1].splits.validation
    one_patient = images.groups == images.groups[images.labels == 2][0]
    with pytest.raises(UserError, match="'sea lion' has too few groups"):
        Folds.of(replace(images, rows=images.rows[(images.labels < 2) | one_patient]), 3, 0.1, 0)


def test_each_answer_is_that_of_the_fold_that_held_the_image_out(run, table):
    _, job = job_in(run, *TINY, *table, "method=sgd")
    folds = pd.read_csv(run / "splits.csv")["split"].str.removeprefix("fold ").astype(int).to_numpy() - 1
    members = load(run / "bundles/sgd").members
    clean = stored(run, "sgd")
    pixels = to_unit(job.splits.test.at_once())
    by_member = torch.stack([member(pixels) for member in members]).numpy()
    assert clean.log_probs == pytest.approx(by_member[folds[clean.ids], np.arange(270)], abs=1e-5)
    assert load(run / "bundles/sgd")(pixels).exp().numpy() == pytest.approx(np.exp(by_member).mean(axis=0), abs=1e-5)

    attacked = stored(run, "sgd", Condition(attack="fgsm", epsilon=4 / 255, threat="white_box", steps=1))
    assert attacked.ids.tolist() == clean.ids[:20].tolist()
    assert attacked.extras["clean_log_probs"] == pytest.approx(clean.log_probs[:20], abs=1e-5)
    assert results(run).groupby("shift")["n"].max().to_dict() == {"clean": 270, "fog": 270}


def test_no_calibrator_is_judged_by_an_image_that_it_was_fitted_on(run):
    plain, calibrated = stored(run, "sgd"), stored(run, "sgd+temperature")
    inside = (pd.read_csv(run / "splits.csv")["split"] == "fold 1").to_numpy()[plain.ids]
    log_probs, labels = torch.from_numpy(plain.log_probs), torch.from_numpy(plain.labels)
    from_the_others = Calibration.fit(CALIBRATORS["temperature"], log_probs[~inside], labels[~inside]).module
    assert calibrated.log_probs[inside] == pytest.approx(from_the_others(log_probs[inside]).numpy(), abs=1e-4)
    from_all = Calibration.fit(CALIBRATORS["temperature"], log_probs, labels).metadata["temperature"]
    assert load(run / "bundles/sgd+temperature").readout.calibrator.temperature == pytest.approx(from_all, rel=1e-4)


def test_it_is_called_cross_validated_and_never_guaranteed(run):
    summary = json.loads((run / "summary.json").read_text())
    assert summary["advice"] == "ship" and summary["abstention"]["cross_validated"]
    assert not summary["abstention"]["guaranteed"] and load(run / "bundles/sgd").abstention.cross_validated
    assert "guarantee" not in (run / "report.html").read_text().lower()
    assert not pd.read_csv(run / "label_errors.csv").duplicated("row").any()


def test_only_a_missing_fold_is_trained_again(run, table, calib):
    before = (run / "results.csv").read_bytes()
    written = (run / "checkpoints/baseline_fold1.ckpt").stat().st_mtime_ns
    (run / "checkpoints/baseline_fold2.ckpt").unlink()
    calib(*TINY, *table, "method=sgd", *SHIFTED, "abstention.risk=0.2", f"out={run}")
    assert (run / "checkpoints/baseline_fold1.ckpt").stat().st_mtime_ns == written
    assert (run / "checkpoints/baseline_fold2.ckpt").exists() and (run / "results.csv").read_bytes() == before


def test_a_test_part_is_answered_by_the_folds_mean(calib):
    rows = write_table(Path("images"), 90)
    rows.assign(split=np.where(rows.index < 72, "train", "test")).to_csv("images/labels.csv", index=False)
    words = [*TINY, "data=csv", "data.root=images/labels.csv", "method=sgd", "data.folds=2", "trainer.max_epochs=1"]
    calib(*words, "out=run")
    pixels = to_unit(job_in(Path("run"), *words)[1].splits.test.at_once())
    assert stored(Path("run"), "sgd").log_probs == pytest.approx(load("run/bundles/sgd")(pixels).numpy(), abs=1e-5)


METHODS = {
    "swagbm": ["method.members=2", "method.batch_size=2", "method.batchnorm_images=32", "method.scale=auto"],
    "ensemble": ["method.members=2", "tta=flip", "training.patience=1"],
    "laplace": ["method.members=2", "method.prior_precision=100"],
    "mc_dropout": ["method.members=2", "method.tune_on=corrupted", "method.calibrators=[vector]"],
    "evidential": [],
    "binary_evidential": [],
    "custom": ["method._target_=examples.batch_ensemble.BatchEnsemble", "+method.size=2"],
}


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_every_method_that_trains_is_cross_validated(table, calib, method):
    threats = ["attack.threats=[white_box,one_member,fresh_draws]", "attack.limit=4", "corruption=none"]
    words = [*TINY, *table, f"method={method}", *METHODS[method], *SHIFTED[2:], *threats, "data.folds=2", "out=run"]
    calib(*words, "report.resamples=0")
    for info in RunFolder(Path("run")).records.predictors():
        assert len(stored(Path("run"), info.name).ids) == 270
        assert len(load(f"run/bundles/{info.name}", trust_code=True).members) == 2


@pytest.mark.slow
def test_a_probe_takes_each_image_through_its_backbone_once(table, calib, tmp_path, monkeypatch):
    probe = [*TRAINING, *table, *tiny_dinov2(tmp_path), "model.finetune=head", "method=sgd"]
    passes = []
    forward = FrozenBackbone.forward
    monkeypatch.setattr(
        FrozenBackbone, "forward", lambda self, pixels: passes.append(len(pixels)) or forward(self, pixels)
    )
    calib(*probe, "out=run")
    assert 270 <= sum(passes) < 300
    bundle = load("run/bundles/sgd")
    passes.clear()
    bundle(torch.rand(7, *bundle.preprocessing.shape))
    assert passes == [7] and bundle.passes == 1


@pytest.mark.slow
def test_a_dry_run_counts_every_fold(table, calib, capsys):
    calib(*TINY, *table, "method=sgd", "dry_run=true")
    assert "Every stage works" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["data.holdout=0.2"], "data.holdout has no effect with data.folds"),
        (["adapt=true"], "adapt=true is fitted on one model's training images"),
        (["abstention.score=mutual_information"], "another scale"),
        (["task=evaluate"], "trains none"),
        (["data.folds=100"], "needs 102 groups or more"),
    ],
)
def test_what_cannot_be_cross_validated_is_refused_before_training(table, refusal, words, message):
    assert message in refusal(*TINY, *table, *words, "out=run")
    assert not Path("run/checkpoints").exists()


def test_a_student_is_refused(run, refusal):
    assert "is cross-validated" in refusal("task=distill", f"run={run}")


def test_a_holdout_that_is_too_small_leads_to_folds(table, calib):
    calib(
        *TINY, *table, "data.folds=null", "method=sgd", "decision.positive=cat", "decision.sensitivity=0.95", "out=run"
    )
    summary = json.loads(Path("run/summary.json").read_text())
    assert summary["advice"] == "not_yet" and "data.folds=5" in " ".join(summary["sentences"])
