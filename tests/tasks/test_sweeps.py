"""`-m`, with real processes."""

import math
import os
import subprocess
import sys
from itertools import combinations

import psutil
import pytest
import spies
import yaml
from helpers import TRAINING, metadata, results
from hydra.core.utils import JobReturn

from calib_lightning.base import UserError
from calib_lightning.tasks.devices import DeviceRequest, claim_gpus

pytestmark = pytest.mark.slow

JOB = [*TRAINING, *spies.MODEL, "method=sgd", "method.calibrators=[]", "trainer.max_epochs=1", "report.resamples=0"]


def command(*arguments, **environment):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), **environment}
    return subprocess.Popen([sys.executable, "-m", "calib_lightning", "-m", *arguments], env=environment)


def test_three_jobs_on_two_gpus_never_share_one(tmp_path):
    """Where there is no GPU the two are only names, and the jobs run on the CPU."""
    spy = spies.witness(tmp_path / "notes", seconds="${seed}")
    launcher = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=3", "trainer.accelerator=auto"]
    sweep = command(*JOB, *spy, *launcher, "task=train", "seed=2,0,1", CUDA_VISIBLE_DEVICES="0,1")
    assert sweep.wait(600) == 0
    notes = spies.notes(tmp_path / "notes")
    assert sorted(note["seed"] for note in notes) == [0, 1, 2] and {note["gpu"] for note in notes} == {"0", "1"}
    for one, other in combinations(notes, 2):
        assert one["gpu"] != other["gpu"] or one["ended"] < other["began"] or other["ended"] < one["began"]
    assert len(list(tmp_path.glob("outputs/*/config.yaml"))) == 3


def test_a_claim_takes_only_free_gpus_and_gives_them_back(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5,6,7")
    with (
        claim_gpus(DeviceRequest("gpu", 1, [1])) as named,
        claim_gpus(DeviceRequest("gpu", 2)) as pair,
        claim_gpus(DeviceRequest("gpu", 1)) as last,
    ):
        assert (named, pair, last) == (["5"], ["3", "6"], ["7"])
    with claim_gpus(DeviceRequest("gpu", 4)) as every, claim_gpus(DeviceRequest("cpu", 2)) as none:
        assert (len(every), none) == (4, [])
    with pytest.raises(UserError, match="asks for 5 GPUs"), claim_gpus(DeviceRequest("gpu", 5)):
        pass


def test_jobs_that_differ_in_evaluation_train_once_when_run_together(tmp_path):
    spy = spies.witness(tmp_path / "notes", seconds=2)
    tests = ["corruption=fog,snow", "corruption.severities=1"]
    assert command(*JOB, *spy, *tests, "hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "out=sweep").wait(600) == 0
    (run,) = tmp_path.glob("sweep/digits-*")
    assert len(spies.notes(tmp_path / "notes")) == 1
    assert set(results(run)["shift"]) == {"clean", "fog", "snow"}


def test_a_failed_job_stops_no_other_and_only_it_is_done_again(calib, tmp_path, capsys, monkeypatch):
    sweep = ["-m", *JOB, *spies.witness(tmp_path / "notes", fail_with_seed=0), "seed=0,1", "out=sweep"]
    returned = []
    store = JobReturn.return_value.fset
    recording = property(JobReturn.return_value.fget, lambda job, value: (returned.append(value), store(job, value)))
    monkeypatch.setattr(JobReturn, "return_value", recording)
    with pytest.raises(SystemExit) as stop:  # In batches, after any of which Hydra itself would stop.
        calib(*sweep, "hydra.sweeper.max_batch_size=1")
    *_, listed, total = capsys.readouterr().err.splitlines()
    assert stop.value.code == 1 and "1 of the jobs failed" in total
    assert "seed=0" in listed and listed.endswith("RuntimeError: a <planted> fault")
    (done,) = (path.parent for path in tmp_path.glob("sweep/*/results.csv"))
    assert yaml.safe_load((done / "config.yaml").read_text())["seed"] == 1
    assert returned[1:] == [math.inf, metadata(done)["sgd"]["validation_nll"]]  # What a sweeper minimises.

    before = {path: path.stat().st_mtime_ns for path in done.glob("*/**/*.safetensors")}
    (tmp_path / "notes/mended").touch()
    calib(*sweep)
    assert sorted(note["seed"] for note in spies.notes(tmp_path / "notes")) == [0, 1]
    assert before and before == {path: path.stat().st_mtime_ns for path in before}
    assert not list(tmp_path.glob("sweep/failed/*"))


def test_stopping_a_sweep_stops_its_jobs(tmp_path):
    spy = spies.witness(tmp_path / "notes", seconds=600)
    sweep = command(*JOB, *spy, "hydra/launcher=joblib", "hydra.launcher.n_jobs=2")
    while not list(tmp_path.glob("outputs/*/logs")):
        with pytest.raises(subprocess.TimeoutExpired):
            sweep.wait(0.5)
    family = psutil.Process(sweep.pid).children(recursive=True)
    sweep.terminate()
    assert sweep.wait(60) == 143
    _, left = psutil.wait_procs(family, 30)
    assert len(family) > 1 and not [each for each in left if each.status() != psutil.STATUS_ZOMBIE]
