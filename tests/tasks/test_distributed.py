"""Several real processes on the CPU, over gloo and loopback."""

import multiprocessing
import os
import shutil
import socket
import subprocess
import sys

import numpy as np
import pandas as pd
import psutil
import pytest
import spies
import torch
from helpers import SWAGBM, TRAINING, checkpoint
from on_a_device import tiny_dinov2

from calib_lightning.base import UserError, distributed
from calib_lightning.runs import HOLDOUT, VALIDATION, RunFolder
from calib_lightning.tasks.devices import DeviceRequest, RankInfo, rank_from_launcher, ranks_on_this_node

pytestmark = pytest.mark.slow

# 15 images split into 8 and 7.
TRAIN = [*TRAINING, "task=train", "trainer.accelerator=cpu", "data.batch_size=15", "method.batch_size=4"]


@pytest.fixture(scope="module")
def sweep(calib, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    calib(
        "-m", *TRAIN, *spies.MODEL, *spies.witness(folder / "notes"), "trainer.devices=2", "seed=0,1", f"out={folder}"
    )
    return folder


def seed_zero(sweep):
    return next(run for run in sweep.glob("digits-*") if RunFolder(run).read_config()["seed"] == 0)


def assert_same_training(ours, theirs, tolerance):
    for stage in ("baseline", "collection"):
        states = [checkpoint(folder, stage) for folder in (ours, theirs)]
        torch.testing.assert_close(*(state["state_dict"] for state in states), rtol=0, atol=tolerance)
        pd.testing.assert_frame_equal(*(pd.DataFrame(state["history"]) for state in states), rtol=0, atol=tolerance)
    keys = [key for key in states[0]["callbacks"] if key.startswith("SWAGBM")]
    assert len(keys) == 2
    for key in keys:
        torch.testing.assert_close(*(state["callbacks"][key] for state in states), rtol=0, atol=tolerance)


def test_a_sweep_of_two_rank_jobs_runs_each_once_and_leaves_no_process(sweep):
    notes = spies.notes(sweep / "notes")
    assert len(list(sweep.glob("*/config.yaml"))) == 2
    collected = sorted((note["seed"], note["rank"], note["moments"]) for note in notes if note["stage"] == "collection")
    assert collected == [(0, 0, 2), (0, 1, 0), (1, 0, 2), (1, 1, 0)]  # Only rank 0 holds moments.
    pids = {note["pid"] for note in notes}
    assert len(pids) == 4 and not any(map(psutil.pid_exists, pids))


def test_two_ranks_train_as_one_does(calib, sweep, tmp_path):
    calib(*TRAIN, *spies.MODEL, "out=one")
    assert_same_training(seed_zero(sweep), tmp_path / "one", 2e-5)
    one, two = (RunFolder(run).records.read("timings") for run in (tmp_path / "one", seed_zero(sweep)))
    assert {stage: work["images"] for stage, work in one.items()} == {s: work["images"] for s, work in two.items()}


def test_two_ranks_train_a_users_method_as_one_does(calib, tmp_path):
    job = [*TRAIN, *spies.MODEL, "+method._target_=examples.sam.SAM", "scheduler=cosine", "method.predictors=swagbm"]
    calib(*job, "out=one")
    calib(*job, "trainer.devices=2", "out=two")
    states = [checkpoint(tmp_path / name, "collection") for name in ("one", "two")]
    torch.testing.assert_close(*(state["state_dict"] for state in states), rtol=0, atol=2e-5)
    assert states[1]["history"][-1]["train_loss"] == pytest.approx(states[0]["history"][-1]["train_loss"], abs=1e-4)


@pytest.mark.parametrize("strategy", [[], ["+trainer.strategy=ddp"]], ids=["by default", "typed"])
def test_two_ranks_train_a_model_with_an_unused_weight_as_one_does(calib, tmp_path, strategy):
    job = [*TRAINING, "task=train", "method=sgd", "trainer.max_epochs=1", *tiny_dinov2(tmp_path / "dinov2")]
    calib(*job, "out=one")
    calib(*job, *strategy, "trainer.devices=2", "out=two")
    states = [checkpoint(tmp_path / name, "baseline")["state_dict"] for name in ("one", "two")]
    assert any("mask_token" in name for name in states[0])
    torch.testing.assert_close(*states, rtol=0, atol=2e-5)


def test_two_torchrun_nodes(sweep, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    torchrun += ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"]
    job = ["-m", "calib_lightning", *TRAIN, *spies.MODEL, "trainer.num_nodes=2", "out=run"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
    nodes = [subprocess.Popen([*torchrun, f"--node-rank={node}", *job], env=environment) for node in (0, 1)]
    try:
        assert [node.wait(300) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    assert_same_training(tmp_path / "run", seed_zero(sweep), 1e-6)


def test_two_ranks_evaluate_as_one_does_on_an_odd_test_set(calib, tmp_path, monkeypatch):
    method = ["method.predictors=[sgd,swagbm]", "method.calibrators=[]"]
    model = ["model=custom", "model._target_=spies.with_batchnorm", "method.members=3", "method.batchnorm_images=48"]
    calib(*TRAIN, *model, *method, "data.limit_test=61", "out=one")
    shutil.copytree(tmp_path / "one", tmp_path / "two")
    tests = ["corruption=[fog,impulse_noise]", "corruption.severities=3", "attack=[quick,fgsm]", "attack.batch_size=8"]
    # The second rank gets 14 of PGD's 29 images, and none of FGSM's one at the second budget.
    tests += ["attack.quick_pgd.limit=29", "attack.fgsm.limit=1", "attack.fgsm.budgets=0.1"]
    tests += ["attack.threats=[white_box,transfer,fresh_draws]", "task=evaluate", "trainer.accelerator=cpu"]
    tests += ["report.resamples=0"]
    # The same threads in each, or rounding may flip the sign of a gradient that is nearly zero.
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    calib("-m", *tests, "run=one")
    calib(*tests, "run=two", "trainer.devices=2")

    one, two = (RunFolder(tmp_path / name).records for name in ("one", "two"))
    sizes = set()
    for ours, theirs in zip(two.predictors(), one.predictors(), strict=True):
        assert two.conditions(ours) == one.conditions(theirs)
        for condition in (*one.conditions(theirs), VALIDATION, HOLDOUT):
            split, whole = two.load(ours, condition), one.load(theirs, condition)
            np.testing.assert_array_equal(split.ids, whole.ids)
            np.testing.assert_allclose(split.log_probs, whole.log_probs, atol=1e-4)
            torch.testing.assert_close(
                split.uncertainties | split.extras, whole.uncertainties | whole.extras, atol=1e-4, rtol=0
            )
            sizes.add(len(set(split.ids)))
    assert {61, 29, 1} <= sizes
    assert two.read("timings")["corruptions"]["images"] == 2 * 61 * (1 + 3)
    assert (tmp_path / "two/report.html").exists() and (tmp_path / "two/bundles/swagbm/bundle.json").exists()


def test_a_killed_rank_ends_the_job_and_it_resumes_exactly(calib, tmp_path, monkeypatch, capsys):
    """With BatchNorm, dropout and adversarial training."""
    job = [*TRAIN, "model=custom", "model._target_=interruptible.Model", "trainer.devices=2"]
    job += ["training.pgd_budget=0.05", "training.pgd_steps=1"]
    calib(*job, "out=unbroken")
    with monkeypatch.context() as patch, pytest.raises(SystemExit) as stop:
        patch.setenv("STOP_WITH", "SIGKILL")
        patch.setenv("STOP_AT", "train:65")  # In the last epoch of the collection.
        calib(*job, "out=run")
    assert stop.value.code == 1 and "rank 1 was ended by SIGKILL" in capsys.readouterr().err
    assert not multiprocessing.active_children()
    assert 0 < checkpoint(tmp_path / "run", "collection")["global_step"] < 40
    calib(*job, "out=run")
    assert_same_training(tmp_path / "run", tmp_path / "unbroken", 0)


@pytest.mark.parametrize("size", [1, 2, 3, 8])
def test_shares_hold_each_item_once_in_whole_units(size, monkeypatch):
    for count, unit in np.random.default_rng(0).integers([0, 1], [40, 9], (50, 2)).tolist():
        shares = []
        for rank in range(size):
            monkeypatch.setattr(distributed, "_world", distributed._World(rank, size))
            shares.append(range(count)[distributed.shard(count, unit)])
        assert [item for share in shares for item in share] == list(range(count))
        assert all(share.start % unit == 0 for share in shares if share)
        assert len(shares[0]) == max(map(len, shares)) < min(map(len, shares)) + 2 * unit


@pytest.mark.parametrize(
    ("devices", "count", "indices"),
    [(2, 2, None), ("2", 2, None), ("auto", 3, None), (-1, 3, None), ([2, 0], 2, [0, 2]), ("1,", 1, [1])],
)
def test_lightnings_forms_of_devices(devices, count, indices, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,7")
    assert DeviceRequest.of("auto", devices) == DeviceRequest("auto", count, indices)


def test_ranks_follow_slurm_and_lightnings_variables(monkeypatch):
    with pytest.raises(UserError, match="needs the command on each node"):
        ranks_on_this_node(2, 3, None)
    for name, value in {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1", "NODE_RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    assert ranks_on_this_node(2, 3, None) == [RankInfo(2, 6, 2), RankInfo(3, 6, 2)]
    for name, value in {"STEP_NUM_NODES": 3, "STEP_NUM_TASKS": 3, "NODEID": 2, "PROCID": 5}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert ranks_on_this_node(2, 3, rank_from_launcher()) == [RankInfo(4, 6, 2), RankInfo(5, 6, 2)]
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "6")
    assert ranks_on_this_node(2, 3, rank_from_launcher()) == [RankInfo(5, 6, 2)]
    with pytest.raises(UserError, match=r"set trainer.devices=2 trainer.num_nodes=3"):
        ranks_on_this_node(1, 1, rank_from_launcher())


def test_torchrun_cannot_sweep(refusal, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    assert "torchrun starts one job" in refusal("-m", "seed=0,1")


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus(calib, tmp_path):
    calib(*SWAGBM, "trainer.devices=2", "corruption=quick", "attack=quick", "attack.batch_size=16", "out=run")
    assert pd.read_csv(tmp_path / "run/results.csv")["n"].eq(60).all()
