"""What released versions stored still opens, and gives the answers that it gave then.

`pinned/write.py` wrote `pinned/format1` with commit 514bf53. Those files never change.
"""

import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from helpers import checkpoint
from pinned.write import RUNS, SWAGBM, pixels
from safetensors.torch import load_file
from torch.utils.data import TensorDataset

from calib_lightning import audit, load
from calib_lightning.posteriors import SwagMoments

PINNED = Path(__file__).parents[1] / "pinned/format1"
BUNDLES = sorted(path.parent.relative_to(PINNED).as_posix() for path in PINNED.rglob("bundle.json"))
ANSWERS = load_file(PINNED / "answers.safetensors")


def answers(prefix):
    return {key.removeprefix(f"{prefix}/"): value for key, value in ANSWERS.items() if key.startswith(f"{prefix}/")}


def copy_of(name):
    return shutil.copytree(PINNED / "runs" / name, Path(name).absolute())


def written(folder, *patterns):
    return {path: path.stat().st_mtime_ns for pattern in patterns for path in folder.glob(pattern)}


def assert_same_tables(folder, name, tolerance=1e-6):
    tables = {path.name for path in (PINNED / "runs" / name).glob("*.csv")} - {"timings.csv"}
    assert "results.csv" in tables
    for table in tables:
        ours, theirs = pd.read_csv(folder / table), pd.read_csv(PINNED / "runs" / name / table)
        assert list(ours.columns[: theirs.shape[1]]) == list(theirs.columns)
        # A report finds its intervals, and the labels that a guarantee would take, anew by today's methods.
        estimates = [name for name in theirs.columns if not name.endswith(("_low", "_high", "_needed"))]
        pd.testing.assert_frame_equal(ours[estimates], theirs[estimates], atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("bundle", BUNDLES)
def test_a_bundle_gives_its_answers(bundle):
    prediction = load(PINNED / bundle, trust_code=bundle == "bundles/sgd").predict(pixels())
    found = {"log_probs": prediction.log_probs, **prediction.uncertainties}
    torch.testing.assert_close(found, answers(bundle), atol=1e-4, rtol=1e-4)


def test_a_bundle_is_exported(calib):
    calib("task=export", f"bundle={PINNED / 'runs/finished/bundles/swagbm_4+temperature'}", "out=alone")
    expected = answers("runs/finished/bundles/swagbm_4+temperature")["log_probs"]
    torch.testing.assert_close(load("alone")(pixels()), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["finished", "adam", "audit"])
def test_a_report_is_made_from_the_records(calib, name):
    run = copy_of(name)
    for path in (*run.glob("*.csv"), run / "records/summaries.json"):
        path.unlink()
    calib("task=report", f"runs={run}", f"report.resamples={1000 if name == 'audit' else 20}")
    assert_same_tables(run, name)
    assert (run / "report.html").exists()


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_the_same_command_finds_its_run_and_adds_only_the_statistics_for_monitoring(calib, name):
    folder = pd.read_csv(PINNED / "default_folders.csv", index_col="run").folder[name]
    run = shutil.copytree(PINNED / "runs" / name, Path("outputs", folder))
    parts = "checkpoints/**/*.*", "records/*/*.safetensors", "bundles/_shared/*"
    before = written(run, *parts)
    calib(*RUNS[name])
    upgraded = written(run, *parts)
    assert before.items() <= upgraded.items() and list(Path("outputs").iterdir()) == [run]
    assert all("+reference" in path.name or path.parent.name == "_shared" for path in upgraded.keys() - before)
    calib(*RUNS[name])
    assert written(run, *parts) == upgraded
    assert_same_tables(run, name)


def test_the_checkpoints_give_the_records_again_and_take_new_conditions(calib):
    run = copy_of("finished")
    for path in run.glob("records/*/[cf][lo]*.safetensors"):  # The clean images, and fog.
        path.unlink()
    calib("task=evaluate", f"run={run}", "corruption=[fog,snow]", "corruption.severities=3", "report.resamples=0")
    ours, theirs = (
        pd.read_csv(each / "results.csv").set_index(["predictor", "shift", "attack"])[["nll", "confidence"]]
        for each in (run, PINNED / "runs/finished")
    )
    pd.testing.assert_frame_equal(ours.drop("snow", level="shift"), theirs, atol=1e-4)
    assert len(ours) == len(theirs) + 8


def test_a_run_that_stopped_during_collection_ends_like_the_unbroken_one(calib):
    run = copy_of("stopped")
    assert checkpoint(run, "collection")["global_step"] == 24
    calib(*SWAGBM, "attack=none", f"out={run}")
    ours, theirs = (checkpoint(each, "collection") for each in (run, PINNED / "runs/finished"))
    torch.testing.assert_close(ours["state_dict"], theirs["state_dict"], atol=1e-4, rtol=0)
    pd.testing.assert_frame_equal(pd.DataFrame(ours["history"]), pd.DataFrame(theirs["history"]), atol=1e-4)
    ours, theirs = (
        pd.read_csv(each / "results.csv").query("attack == 'none'") for each in (run, PINNED / "runs/finished")
    )
    assert ours.predictor.tolist() == theirs.predictor.tolist()
    assert ours.nll.tolist() == pytest.approx(theirs.nll.tolist(), abs=1e-3)


def test_an_ensemble_grows(calib):
    run = copy_of("ensemble")
    before = written(run, "checkpoints/*.ckpt")
    calib(f"run={run}", "method.members=3", "report.resamples=0")
    assert len(load(run / "bundles/ensemble").members) == 3 and before.items() < written(run, "checkpoints/*").items()


def test_old_runs_are_pooled_with_new_ones(calib):
    for name in ("finished", "ensemble"):
        shutil.copytree(PINNED / "runs" / name, Path("sweep", name))
    calib(*RUNS["ensemble"], "seed=1", "out=sweep/new")
    calib("task=report", "runs=sweep", "report.resamples=20")
    rows = pd.read_csv("sweep/comparison.csv").query("suite == 'clean images'").set_index("predictor")
    assert rows.seeds[["sgd", "ensemble", "swagbm_2+temperature"]].tolist() == [2, 2, 1]
    assert set(rows.baseline.drop("sgd")) == {"sgd", "sgd+temperature"} and rows.paired_seeds["ensemble"] == 2


def test_an_audit_goes_on_in_its_folder(no_figures):
    data = TensorDataset(pixels().repeat(10, 1, 1, 1), torch.arange(30) % 10)
    model, run = load(PINNED / "runs/adam/bundles/adam"), copy_of("audit")
    before = written(run, "records/pretrained-*/*.safetensors")
    table = audit(model, data, run, corruption="none", attack="none", calibration=0.4)
    assert table.nll.tolist() == pytest.approx(pd.read_csv(PINNED / "runs/audit/results.csv").nll.tolist(), abs=1e-4)
    assert before and written(run, "records/pretrained-*/*.safetensors") == before


def test_moments_give_the_same_draws_and_go_on_collecting():
    model = torch.nn.Linear(3, 2)
    moments = SwagMoments(model, rank=3, batch_size=2)
    moments.load_state_dict(torch.load(PINNED / "moments.pt", weights_only=True))
    torch.testing.assert_close(moments.sample(0.5, 7), answers("draw"))
    torch.nn.init.ones_(model.weight), torch.nn.init.ones_(model.bias)
    moments.update()
    torch.testing.assert_close(moments.sample(0.5, 7), answers("next_draw"))
