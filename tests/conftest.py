import copy
import os
import sys
import tempfile

import matplotlib
import pytest
import torch
from helpers import skip_figures
from hydra._internal.config_repository import ConfigRepository
from hydra._internal.hydra import Hydra

from calib_lightning.cli import main

os.environ.update(HF_HUB_OFFLINE="1", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", ORT_DISABLE_TELEMETRY="1")
os.environ.update({f"WANDB_X_DISABLE_{what}": "true" for what in ("STATS", "META", "MACHINE_INFO")})
os.environ["MPLCONFIGDIR"] = matplotlib.get_cachedir()  # Or each test's processes would list the fonts again.
os.environ["XDG_STATE_HOME"] = (_STATE := tempfile.TemporaryDirectory()).name  # Where the runs' code is trusted.
os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
torch.cpu._is_avx512_bf16_supported = lambda: False  # So that precision=auto is the same on every CPU.


def _parsed_once(repository, config_path, load=ConfigRepository.load_config, known={}):  # noqa: B006
    """Hydra would parse each of its files and ours again for every command. A --config-dir may change meanwhile."""
    if any(source.provider == "command-line" for source in repository.get_sources()):
        return load(repository, config_path)
    if config_path not in known:
        known[config_path] = load(repository, config_path)
    return copy.deepcopy(known[config_path])


ConfigRepository.load_config = _parsed_once
os.fsync = lambda _: None  # No test outlives a power cut.


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("XDG_CACHE_HOME", "WANDB_DATA_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "cache"))


def run_command(*arguments, figures=False):
    """The command line, in this process. `figures="built"` makes them, and only `figures=True` also rasterises them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["calib", *map(str, arguments)])
        patch.setattr(sys, "path", list(sys.path))
        patch.setattr(Hydra, "get_mode", lambda *_, **__: None)  # It composes the config once more, to find that None.
        skip_figures(patch, figures)
        main()


@pytest.fixture
def no_figures(monkeypatch):
    skip_figures(monkeypatch)


@pytest.fixture(scope="session")
def calib():
    return run_command


@pytest.fixture
def refusal(capsys):
    """Runs a command that must be refused, and returns its one line."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            run_command(*arguments)
        assert stop.value.code == 2
        printed = capsys.readouterr().err
        assert "Traceback" not in printed and "Error executing job" not in printed
        line = printed.splitlines()[-1]
        assert line.startswith("error: ")
        return line

    return run
