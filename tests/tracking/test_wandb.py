"""The real client, offline. What it would upload is read back from its own files."""

import json
import os
import re
import struct

import numpy as np
import pytest
import spies
import wandb
from helpers import SWAGBM, TINY, TRAINING, command_line, random_images, results, start, status_of, write_folders
from matplotlib.figure import Figure
from PIL import Image
from wandb.proto.wandb_internal_pb2 import Record

from calib_lightning.tracking import build_workspace

_BLOCK = 32768


@pytest.fixture(autouse=True)
def _fresh_client():
    yield
    wandb.teardown()


def messages(path):
    """A .wandb file is a LevelDB log: blocks of pieces, each after a checksum, a length and a kind."""
    data, place, pieces = path.read_bytes(), 7, b""
    while place + 7 <= len(data):
        if (left := -place % _BLOCK) < 7:
            place += left
        _, length, kind = struct.unpack_from("<IHB", data, place)
        pieces, place = pieces + data[place + 7 : place + 7 + length], place + 7 + length
        if kind in (1, 4):  # A whole message, or the last piece of one.
            yield Record.FromString(pieces)
            pieces = b""


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def offline_runs(folder):
    runs = []
    for path in sorted(folder.glob("**/offline-run-*/run-*.wandb"), key=lambda path: path.stat().st_mtime):
        found = {}
        for message in messages(path):
            found.setdefault(kind := message.WhichOneof("record_type"), []).append(getattr(message, kind))
        runs.append(found)
    return runs


def test_three_jobs_are_three_runs_and_the_second_is_marked_failed(calib, tmp_path):
    job = [*TRAINING, *spies.MODEL, "task=train", "method=sgd", *spies.witness(tmp_path / "notes", fail_with_seed=1)]
    with pytest.raises(SystemExit):
        calib("-m", *job, "logger=wandb", "seed=0,1,2", "out=my_sweep")
    runs = offline_runs(tmp_path)
    assert len({run["run"][0].run_id for run in runs}) == 3
    assert [values(run["run"][0].config.update)["seed"] for run in runs] == [0, 1, 2]
    assert [run["exit"][0].exit_code for run in runs] == [0, 1, 0]
    assert {run["run"][0].run_group for run in runs} == {"my_sweep"}


@pytest.mark.slow
def test_a_run_holds_what_the_folder_does(calib, tmp_path, capsys, monkeypatch):
    study = [*SWAGBM, "method.predictors=[sgd,swagbm]", "method.calibrators=[]", "logger=wandb", "logger.bundles=true"]
    study += ["corruption=[fog,snow]", "corruption.severities=[1,5]", "attack=quick", "attack.limit=10", "out=run"]
    monkeypatch.setattr(Figure, "savefig", lambda _, target, **__: Image.new("L", (4, 4)).save(target, "PNG"))
    calib(*study, figures=True)
    assert "wandb sync" in capsys.readouterr().err
    (run,) = offline_runs(tmp_path)
    history, table = (
        [values(row.item) for row in run["history"]],
        results(tmp_path / "run").query("predictor=='swagbm'"),
    )

    def curve(key, axis):
        return {row[axis]: row[key] for row in history if key in row}

    clean, means = table.iloc[0], table.query("severity > 0").groupby("severity")["nll"].mean()
    assert curve("generated_cifar/nll/swagbm", "severity") == pytest.approx({0: clean.nll, **means})
    worst = table.query("threat == 'worst'").iloc[0]
    assert curve("attacked_linf/nll/swagbm", "budget") == pytest.approx({0: clean.nll, worst.epsilon: worst.nll})
    summary = {key: value for each in run["summary"] for key, value in values(each.update).items()}
    assert summary["clean/accuracy/swagbm"] == clean.accuracy
    assert [row["epoch"] for row in history if "trunk/val_nll" in row or "baseline/val_nll" in row] == [1, 2, 3, 4]
    assert curve("collection/swagbm_4_observations", "epoch") == {3: 2, 4: 4}  # Nine steps an epoch.
    keys = {key.partition(".")[0] for row in history for key in row}
    assert {"tables/results", "tables/timings", "figures/reliability"} <= keys
    (bundles,) = (artifact for artifact in run["artifact"] if artifact.type == "model")
    assert "swagbm/bundle.json" in {entry.path for entry in bundles.manifest.contents}

    assert all(entry.local_path.startswith(str(tmp_path / "run/bundles")) for entry in bundles.manifest.contents)
    weights = {path.read_bytes() for path in (tmp_path / "run/bundles").rglob("*.safetensors")}
    assert sum(path.read_bytes() in weights for path in tmp_path.rglob("*") if path.is_file()) == len(weights)

    calib(*study)
    assert len(offline_runs(tmp_path)) == 1


@pytest.mark.slow
def test_every_panel_of_the_dashboard_draws_keys_that_a_study_logs(calib, tmp_path):
    write_folders(tmp_path / "set/train", *random_images(60, 2))
    write_folders(tmp_path / "set/test", *(test := random_images(10, 2, seed=1)))
    (tmp_path / "C").mkdir()
    np.save("C/fog.npy", np.tile(test[0].transpose(0, 2, 3, 1), (5, 1, 1, 1)))
    np.save("C/labels.npy", np.tile(test[1], 5))
    study = [*SWAGBM, "data=folder", "data.root=set", "method.batch_size=2", "method.predictors=[sgd,swagbm]"]
    study += ["corruption=fog", "corruption.severities=3", "attack=[fgsm,pgd_l2]", "attack.budgets=0.1"]
    study += ["attack.pgd_l2.steps=1", "logger=wandb", "out=run"]
    for source in ("corruption.constants=cifar", "corruption.constants=imagenet", "corruption.root=C"):
        calib(*study, source)

    run = offline_runs(tmp_path)[-1]
    history = [values(row.item) for row in run["history"]]
    panels = [panel for section in build_workspace("team", "project").sections for panel in section.panels]
    assert len(panels) == 19
    for panel in panels:
        points = [(key, row[panel.x]) for row in history for key in row if re.search(panel.metric_regex, key)]
        assert len({x for _, x in points}) >= 2, panel.metric_regex


@pytest.mark.slow
@pytest.mark.parametrize("broken", ["init", "Run.log", "Run.finish"])
def test_a_failing_client_costs_no_result(calib, tmp_path, monkeypatch, capsys, broken):
    def fail(*_, **__):
        raise ConnectionError("the line is down")

    study = [*TINY, "method=sgd", "logger=wandb", "out=run"]
    with monkeypatch.context() as patch:
        patch.setattr(f"wandb.{broken}", fail)
        calib(*study)
    assert capsys.readouterr().err.count("W&B failed (the line is down)") == 1
    assert len(results(tmp_path / "run")) == 2
    wandb.teardown()
    calib(*study)
    assert len([row for row in offline_runs(tmp_path)[-1]["history"] if "epoch" in values(row.item)]) == 4


def into_a_log(*arguments):
    os.dup2(os.open("log", os.O_WRONLY | os.O_CREAT), 2)
    command_line(*arguments)
    wandb.teardown()


def test_with_no_login_it_goes_offline(tmp_path):
    """The service's address is a closed port of this machine, in case that ever stops being so."""
    environment = {"HOME": str(tmp_path), "NETRC": str(tmp_path / "none"), "WANDB_BASE_URL": "http://127.0.0.1:9"}
    command = *TINY, "task=train", "method=sgd", "data.holdout=0.3", "logger=wandb", "out=run"
    assert status_of(start(into_a_log, *command, WANDB_MODE=None, WANDB_API_KEY=None, **environment)) == 0
    assert "wandb sync" in (printed := (tmp_path / "log").read_text()) and "warning" not in printed
    assert len(offline_runs(tmp_path)) == 1


def test_offline_the_dashboard_is_written_to_a_file(calib, refusal, tmp_path):
    assert "needs logger=wandb" in refusal("task=dashboard")
    calib("task=dashboard", "logger=wandb", "out=here")
    sections = json.loads((tmp_path / "here/dashboard.json").read_text())["section"]["panelBankConfig"]["sections"]
    panel = sections[0]["panels"][1]["config"]
    assert (panel["xAxis"], panel["metricRegex"], panel["useMetricRegex"]) == (
        "severity",
        "^generated_cifar/nll/",
        True,
    )
