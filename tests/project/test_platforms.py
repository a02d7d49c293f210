"""What libraries and systems really do. Where that needs hardware, the logic is tested on a stand-in."""

import argparse
import contextlib
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import timm
import torch
from helpers import TINY, random_images, request, write_folders

from calib_lightning.base import memory as resources
from calib_lightning.data import images, make_splits
from calib_lightning.evaluation import corrupted_sets
from calib_lightning.studies import Command
from calib_lightning.tasks import workers
from calib_lightning.tasks.catalogue import TASKS
from calib_lightning.tasks.devices import RankInfo, rank_from_launcher
from calib_lightning.tracking import WandbLoggerSettings
from calib_lightning.tracking.wandb_run import WandbRun
from calib_lightning.training import TrainerFactory
from calib_lightning.training.speed import GraphedStep

CPU = torch.device("cpu")


def test_the_checkout_runs_with_no_installed_configs(tmp_path):
    for name in ("calib_lightning", "conf"):
        shutil.copytree(Path(__file__).parents[2] / name, tmp_path / name)
    code = "import sys; sys.modules['calib_lightning.conf'] = None; import calib_lightning.__main__ as m; m.main()"
    command = [sys.executable, "-c", code, "+experiment=vit_cifar100_swagbm", "--cfg", "job"]
    assert "kind: vit" in subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_help_that_is_made_late_passes_the_check_of_python_3_14(calib, monkeypatch, capsys):
    def add_argument(parser, *names, add=argparse.ArgumentParser.add_argument, **options):
        parser._check_help(action := add(parser, *names, **options))
        return action

    monkeypatch.setattr(argparse._ActionsContainer, "_check_help", lambda _, action: "%" in (action.help or ""), False)
    monkeypatch.setattr("argparse.ArgumentParser.add_argument", add_argument)
    with contextlib.suppress(SystemExit):
        calib("--cfg", "job")
    assert "max_epochs" in capsys.readouterr().out


def test_synchronised_batchnorm_keeps_timms_activations():
    trainer = TrainerFactory(request(*TINY, "+trainer.sync_batchnorm=true").trainer)(logger=False)
    model, pixels = timm.create_model("test_efficientnet").eval(), torch.rand(2, 3, 32, 32)
    before, synced = model(pixels), trainer._accelerator_connector._layer_sync.apply(model).eval()
    assert any(isinstance(each, torch.nn.SyncBatchNorm) for each in synced.modules())
    torch.testing.assert_close(synced(pixels), before)


@pytest.fixture
def mock_cuda(monkeypatch):
    for name in ("Stream", "CUDAGraph", "current_stream", "stream", "graph"):
        monkeypatch.setattr(torch.cuda, name, mock.MagicMock())
    monkeypatch.setattr(torch.random, "fork_rng", mock.MagicMock())


def test_a_graph_is_refused_for_a_model_that_returns_more_than_a_tensor(mock_cuda):
    layer = torch.nn.Linear(2, 2)
    with pytest.raises(ValueError, match=r"returns a dict: set speed\.graphs=false"):
        GraphedStep(layer, lambda x: {"logits": layer(x)})(torch.ones(1, 2))


def test_a_graph_is_captured_with_no_cache_of_cast_weights(mock_cuda):
    layer, seen = torch.nn.Linear(2, 2), []
    with torch.autocast("cpu", cache_enabled=True):
        GraphedStep(layer, lambda x: seen.append(torch.is_autocast_cache_enabled()) or layer(x))(torch.ones(1, 2))
        assert seen == [False] * 3 and torch.is_autocast_cache_enabled()


def test_images_stream_with_the_containers_cores_and_block_off_cuda(monkeypatch):
    batch, test = mock.Mock(), make_splits(request().data, CPU).test
    monkeypatch.setattr(images, "cpu_count", lambda: 4)
    monkeypatch.setattr(images, "DataLoader", loader := mock.Mock(return_value=[batch] * 10))
    for device in map(torch.device, ("mps", "cuda")):
        list(replace(test, device=device).stream(torch.arange(10).split(1)))
        batch.to.assert_called_with(device, non_blocking=device.type == "cuda")
    assert loader.call_args.kwargs["num_workers"] == 3


def test_an_upload_that_is_cut_short_is_an_error(monkeypatch, tmp_path):
    monkeypatch.setattr("wandb.init", init := mock.Mock())
    WandbRun(WandbLoggerSettings(**request("logger=wandb").logger.model_dump()), "study", {}, tmp_path, None)
    assert init.call_args.kwargs["settings"].finish_timeout_raises


@pytest.mark.parametrize(("bundles", "seconds"), [(False, 600), (True, 0)])
def test_an_upload_of_bundles_has_no_time_limit(monkeypatch, tmp_path, bundles, seconds):
    monkeypatch.setattr("wandb.init", init := mock.Mock())
    WandbRun(request("logger=wandb", f"logger.bundles={bundles}").logger, "study", {}, tmp_path, None)
    assert init.call_args.kwargs["settings"].finish_timeout == seconds


def test_published_rows_in_another_order_cannot_be_kept_from_calibration():
    pixels, labels = random_images(20, 2, (3, 32, 32))
    write_folders(Path("set"), pixels, labels)
    Path("C").mkdir()
    np.save("C/fog.npy", np.tile(pixels.transpose(0, 2, 3, 1), (5, 1, 1, 1)))
    settings = request("data=folder", "data.root=set", "data.calibration=0.4", "corruption=fog", "corruption.root=C")
    splits = make_splits(settings.data, CPU)
    np.save("C/labels.npy", np.tile(labels, 5))
    with pytest.raises(ValueError, match="not in the order of the clean ones"):
        corrupted_sets(settings.corruption, settings.data, splits)
    np.save("C/labels.npy", np.tile(np.sort(labels), 5))
    assert (
        corrupted_sets(settings.corruption, settings.data, splits)[0].load().rows.tolist() == splits.test.rows.tolist()
    )


def test_an_interactive_slurm_job_is_one_process(monkeypatch):
    for name, value in {"STEP_NUM_TASKS": "4", "STEP_NUM_NODES": "1", "PROCID": "0", "JOB_NAME": "calib"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert rank_from_launcher() == RankInfo(0, 4, 4)
    monkeypatch.setenv("SLURM_JOB_NAME", "bash")
    assert rank_from_launcher() is None


def test_ranks_wait_for_hours_and_name_the_interface_if_they_cannot_meet(monkeypatch):
    monkeypatch.setattr("torch.distributed.init_process_group", init := mock.Mock(side_effect=RuntimeError("refused")))
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    command = Command({"trainer": {"accelerator": "cpu"}})
    with pytest.raises(ValueError, match="set GLOO_SOCKET_IFNAME"):
        workers._run(TASKS["study"], command, RankInfo(0, 2, 1), None)
    assert init.call_args.args[2].total_seconds() > 3600


def test_a_system_with_no_sigkill_still_names_a_dead_rank(monkeypatch, tmp_path):
    monkeypatch.delattr(signal, "SIGKILL")
    assert "exited with status 3" in str(workers._cause(tmp_path, {0: 3}))


@pytest.mark.parametrize(
    ("line", "file"),
    [("0::/slurm/job/step", "slurm/job/memory.max"), ("4:memory:/job/step", "memory/job/memory.limit_in_bytes")],
)
def test_the_memory_limit_is_that_of_the_processs_own_group(monkeypatch, tmp_path, line, file):
    (tmp_path / "cgroup").write_text(f"3:cpu:/other\n{line}\n")
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text("5000\n")
    (tmp_path / "memory.max").write_text("max\n")
    monkeypatch.setattr(resources, "_OWN_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(resources, "_CGROUPS", tmp_path)
    monkeypatch.setattr("psutil.Process.memory_info", lambda _: SimpleNamespace(rss=1000))
    assert resources.free_memory(CPU) == 4000
