"""method.tune_on=corrupted."""

import numpy as np
import pytest
import torch
from helpers import SWAGBM, TINY, job_in, metadata, random_images, stored
from scipy import optimize, special

from calib_lightning import load
from calib_lightning.corruptions import EXTRA_CORRUPTIONS, corrupt
from calib_lightning.evaluation.corrupted import apply_extra_corruptions
from calib_lightning.runs import VALIDATION, RunFolder


def test_each_extra_corruption_and_severity_gets_an_equal_share_and_a_sixth_stay_clean():
    pixels, ids = torch.from_numpy(random_images(48, 2)[0]), torch.arange(48) + 7
    mixed = apply_extra_corruptions(pixels, ids)
    assert (mixed == pixels).flatten(1).all(1).sum() == 8
    for name in EXTRA_CORRUPTIONS:
        for severity in range(1, 6):
            assert (mixed == corrupt(pixels, name, severity, ids=ids)).flatten(1).all(1).sum() == 2, (name, severity)
    assert torch.equal(apply_extra_corruptions(pixels[5:9], ids[5:9]), mixed[5:9])


def test_the_temperature_is_the_best_for_the_corrupted_validation_images(calib, tmp_path):
    training, run = [*TINY, "method=sgd", "data.validation=0.4", "trainer.max_epochs=12"], tmp_path / "run"
    calib(*training, f"out={run}")
    clean, thresholds_from = metadata(run), stored(run, "sgd", VALIDATION).log_probs
    calib("task=evaluate", f"run={run}", "method.tune_on=corrupted")

    images = job_in(run, *training)[1].splits.validation
    pixels = apply_extra_corruptions(images.resident, torch.from_numpy(images.rows))
    with torch.no_grad():
        logits = load(run / "bundles/sgd")(pixels / 255).double().numpy()

    def nll(temperature):
        return -special.log_softmax(logits / temperature, 1)[np.arange(len(images)), images.labels].mean()

    best = optimize.minimize_scalar(nll, bounds=(0.01, 100), method="bounded")
    found = metadata(run)
    assert found["sgd"]["validation_nll"] == pytest.approx(nll(1), abs=1e-4)
    assert found["sgd+temperature"]["temperature"] == pytest.approx(best.x, rel=1e-3)
    assert clean["sgd+temperature"]["temperature"] != pytest.approx(best.x, rel=1e-2)
    np.testing.assert_array_equal(stored(run, "sgd", VALIDATION).log_probs, thresholds_from)
    variants = [(each.name, each.settings) for each in RunFolder(run).records.variants()]
    assert variants == [("sgd", {}), ("sgd+temperature", {}), ("sgd+temperature", {"tune_on": "corrupted"})]

    calib("task=evaluate", f"run={run}", "method.tune_on=clean")
    assert metadata(run) == clean


@pytest.mark.slow
def test_a_tuned_scale_does_not_reuse_what_clean_images_gave(calib, tmp_path):
    study = *SWAGBM, "method.predictors=swagbm", "method.scale=auto", "bundles=false"
    calib(*study, "out=first_clean")
    clean = metadata(tmp_path / "first_clean")
    for out in ("first_clean", "fresh"):
        calib(*study, "method.tune_on=corrupted", f"out={out}")
    assert metadata(tmp_path / "first_clean") == metadata(tmp_path / "fresh") != clean


def test_an_ensemble_is_tuned_as_its_members_are(calib, refusal, tmp_path):
    for seed, tune_on in enumerate(("corrupted", "corrupted", "clean")):
        calib(*TINY, "task=train", "method=sgd", f"seed={seed}", f"method.tune_on={tune_on}", f"out={seed}")
    ensemble = "task=ensemble", "members=2", "corruption=none", "attack=none", "report.resamples=0"
    assert "differ in method.tune_on" in refusal(*ensemble, "runs=[0,2]", "out=mixed")
    calib(*ensemble, "runs=[0,1]", "out=alike")
    assert RunFolder(tmp_path / "alike").records.predictors()[-1].settings["tune_on"] == "corrupted"


def test_an_audit_needs_images_to_tune_on(refusal):
    assert "set data.calibration" in refusal("task=evaluate", "method.tune_on=corrupted")
