"""The built wheel, used far from the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import yaml
from helpers import SWAGBM

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    for name in ("calib_lightning", "conf"):
        shutil.copytree(ROOT / name, folder / "source" / name)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder / "source")
    build = "from setuptools import build_meta; build_meta.build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=folder / "source", check=True, capture_output=True)
    zipfile.ZipFile(next(folder.glob("*.whl"))).extractall(folder / "site")
    return folder / "site"


def files(folder, prefix=""):
    return {prefix + str(p.relative_to(folder)) for p in folder.rglob("*.*") if "__pycache__" not in p.parts}


def python(unpacked, *arguments):
    environment = os.environ | {"PYTHONPATH": str(unpacked)}
    done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done


def test_the_wheel_has_every_file(unpacked):
    assert files(unpacked / "calib_lightning") == files(ROOT / "calib_lightning") | files(ROOT / "conf", "conf/")


def test_the_wheel_runs_a_users_experiment(unpacked, tmp_path):
    (tmp_path / "mine/experiment").mkdir(parents=True)
    (tmp_path / "mine/experiment/slow.yaml").write_text("# @package _global_\noptimizer:\n  lr: 0.003\n")
    options = (
        "--config-dir",
        "mine",
        "+experiment=slow",
        "method.predictors=[swagbm]",
        "report.figures=false",
        "out=run",
    )
    assert "swagbm+temperature" in python(unpacked, "-m", "calib_lightning", *options, *SWAGBM).stdout
    assert yaml.safe_load((tmp_path / "run/config.yaml").read_text())["optimizer"]["lr"] == 0.003
    assert (tmp_path / "run/report.html").exists()


def test_help_does_not_import_torch(unpacked):
    done = python(unpacked, "-X", "importtime", "-m", "calib_lightning", "--help")
    assert "swagbm" in done.stdout
    assert "hydra" in done.stderr and "torch" not in done.stderr
