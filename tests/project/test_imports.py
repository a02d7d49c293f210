"""A command imports only the libraries that its work needs. Each of these takes from a third of a second to several."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import SWAGBM, write_table

SLOW_TO_IMPORT = {
    "pytorch_lightning",
    "torchmetrics",
    "torchvision",
    "torch._dynamo",
    "foolbox",
    "timm",
    "transformers",
}
SLOW_TO_IMPORT |= {"sklearn", "scipy.stats", "matplotlib", "torch"}
PROGRAM = """
import atexit, json, sys
from calib_lightning.cli import main
atexit.register(lambda: print(json.dumps(list(sys.modules))))
main()
"""

pytestmark = pytest.mark.slow


def slow_imports(*arguments, status=0):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, "-c", PROGRAM, *arguments]
    process = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    assert process.returncode == status, process.stderr
    return SLOW_TO_IMPORT.intersection(json.loads(process.stdout.splitlines()[-1]))


def test_a_finished_study_and_its_bundle_need_no_lightning(calib, tmp_path):
    study = [*SWAGBM, "attack=fgsm", "attack.limit=4", "report.figures=false", "out=run"]
    calib(*study)
    assert slow_imports(*study) == {"torch", "matplotlib"}
    write_table(tmp_path / "new", count=4)
    assert slow_imports("task=predict", "bundle=run/bundles/sgd", "input=new/images") == {"torch"}


def test_a_fault_in_the_settings_or_in_a_table_is_found_before_torch_is_imported(tmp_path):
    for mistake in ("data.validation=2", "optimizer.lr=-1", "scheduler.warmup=-1"):
        assert slow_imports(mistake, status=2) == set()
    write_table(tmp_path / "data", count=6)
    (tmp_path / "data/images/0001.png").unlink()
    assert slow_imports("data=csv", "data.root=data/labels.csv", status=2) == set()
