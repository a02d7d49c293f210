"""What commit 79c4753 stored still opens, and its commands go on with their folders under the defaults that they had.

`pinned/write_format2.py` wrote `pinned/format2` with that commit. Those files never change.
"""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from helpers import checkpoint
from pinned.write_format2 import RUNS, SCORE, STOPPED, pixels
from safetensors.torch import load_file

from calib_lightning import load
from calib_lightning.runs import CLEAN, RunFolder

PINNED = Path(__file__).parents[1] / "pinned/format2"
BUNDLES = sorted(path.parent.relative_to(PINNED).as_posix() for path in PINNED.rglob("bundle.json"))
ANSWERS = load_file(PINNED / "answers.safetensors")


@pytest.fixture(autouse=True)
def _in_a_copy(_own_folders):
    shutil.copytree(PINNED, Path(), dirs_exist_ok=True)


def assert_same_results(folder, name, tolerance=1e-6):
    ours, theirs = pd.read_csv(Path(folder, "results.csv")), pd.read_csv(PINNED / "runs" / name / "results.csv")
    estimates = [column for column in theirs.columns if not column.endswith(("_low", "_high"))]
    pd.testing.assert_frame_equal(ours[estimates], theirs[estimates], atol=tolerance, rtol=tolerance)


def written(folder):
    patterns = "checkpoints/**/*.*", "records/*/*.safetensors"
    return {path: path.stat().st_mtime_ns for pattern in patterns for path in Path(folder).glob(pattern)}


def test_each_bundle_gives_its_answers():
    assert len(BUNDLES) > 5
    for name in BUNDLES:
        bundle = load(name)
        prediction = bundle.predict(pixels(bundle))
        found = {"log_probs": prediction.log_probs, **prediction.uncertainties}
        expected = {key.removeprefix(f"{name}/"): each for key, each in ANSWERS.items() if key.startswith(f"{name}/")}
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_an_exported_file_answers_as_its_bundle_does():
    bundle, session = load("runs/folder/bundles/sgd+temperature"), onnxruntime.InferenceSession("folder.onnx")
    probs = session.run(None, {session.get_inputs()[0].name: pixels(bundle).float().numpy()})[0]
    np.testing.assert_allclose(probs, bundle(pixels(bundle)).exp().detach(), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_the_same_command_goes_on_with_its_folder_again_and_again(calib, capsys, name):
    run = shutil.copytree(
        f"runs/{name}", Path("outputs", pd.read_csv("default_folders.csv", index_col="run").folder[name])
    )
    # The name of a default folder depends on where a model's own folder is, and that has moved.
    out = [f"out={run}"] if "model.name=dinov2" in RUNS[name] else []
    before = written(run)
    for _ in range(2):  # The first rewrites config.yaml in today's format.
        calib(*RUNS[name], *out)
        assert "was begun under earlier defaults" in capsys.readouterr().err
    # The statistics for monitoring are fitted once more, since those of format 1 lack the labels' shares.
    after = {path: time for path, time in written(run).items() if path in before or "+reference-" not in path.name}
    assert after == before and list(Path("outputs").iterdir()) == [run]
    assert_same_results(run, name)


@pytest.mark.parametrize("name", ["probe", "folder", "augmix"])
def test_the_checkpoints_give_the_records_again(calib, name):
    for path in Path("runs", name).glob("records/*/clean*.safetensors"):
        path.unlink()
    calib("task=evaluate", f"run=runs/{name}", "report.resamples=20")
    assert_same_results(f"runs/{name}", name, 1e-3)


@pytest.mark.parametrize(("name", "stage"), STOPPED.items())
def test_a_stopped_run_ends_like_the_unbroken_one(calib, name, stage):
    stopped, finished = Path(f"runs/stopped_{name}"), PINNED / "runs" / name
    assert 0 < checkpoint(stopped, stage)["global_step"] < checkpoint(finished, stage)["global_step"]
    calib(*RUNS[name], f"out={stopped}")
    torch.testing.assert_close(
        *(checkpoint(each, stage)["state_dict"] for each in (stopped, finished)), atol=1e-3, rtol=0
    )


def test_the_verdict_says_what_an_earlier_release_may_have_got_wrong(calib):
    def sentences(run):
        calib("task=report", f"runs={run}", "report.resamples=0")
        return " ".join(json.loads(Path(run, "summary.json").read_text())["sentences"])

    assert "did not keep copies together" in sentences("runs/folder") and "earlier" not in sentences("runs/augmix")
    run = RunFolder(Path("runs/augmix"))
    run.config.write_text(run.config.read_text().replace("format: 2", "format: 1"))
    predictors = [replace(each, metadata={**each.metadata, "temperature": 0.01}) for each in run.records.predictors()]
    run.records.register(predictors)
    for each in predictors:
        run.records.save(each, replace(run.records.load(each, CLEAN), notes={"precision": "bf16-mixed"}))
    assert "AugMix in bfloat16" in (said := sentences(run.path)) and "temperature of 0.01" in said


def test_a_new_folder_gets_todays_defaults(calib):
    calib(*RUNS["probe"], "out=anew")
    assert pd.read_csv("anew/splits.csv").groupby("group")["split"].nunique().max() == 1


def test_a_setting_that_was_typed_today_is_not_taken_for_an_earlier_default(calib, refusal):
    calib(*RUNS["binary_evidential"], "method.correct_evidence_weight=0", "task=train", "out=paper")
    assert "correct_evidence_weight" in refusal(*RUNS["binary_evidential"], "task=train", "out=paper")


def test_scored_predictions_are_reported_again_and_grouped_when_scored_again(calib):
    calib("task=report", "runs=runs/score", "report.resamples=20")
    assert_same_results("runs/score", "score")
    calib(*SCORE, "out=runs/score")
    assert "groups by 'patient'" in json.loads(Path("runs/score/records/about.json").read_text())["about"]["subtitle"]
