import os
import sys
from pathlib import Path

import matplotlib
import pytest
import torch
from matplotlib.figure import Figure

from calib_lightning.__main__ import main

os.environ.update(HF_HUB_OFFLINE="1", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
os.environ.update({f"WANDB_X_DISABLE_{what}": "true" for what in ("STATS", "META", "MACHINE_INFO")})
os.environ["MPLCONFIGDIR"] = matplotlib.get_cachedir()  # Or each test's processes would list the fonts again.
os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
torch.cpu._is_avx512_bf16_supported = lambda: False  # So that precision=auto is the same on every CPU.


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("XDG_CACHE_HOME", "WANDB_DATA_DIR", "WANDB_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "cache"))


def run_command(*arguments, figures=False):
    """The command line, in this process. Figures are built but, unless asked for, not rasterised."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["calib", *map(str, arguments)])
        patch.setattr(sys, "path", list(sys.path))
        if not figures:
            patch.setattr(Figure, "savefig", lambda _, target, **__: isinstance(target, Path) and target.touch())
        main()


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
