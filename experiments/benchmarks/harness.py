"""What the benchmarks share: their options, a job built from overrides, and a clock that waits for the GPU."""

import argparse
import logging
import os
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from calib_lightning.base.kernels import has_bfloat16
from calib_lightning.runs import RunFolder
from calib_lightning.studies.assembly import assemble_job, prepare_trainers_and_splits
from calib_lightning.studies.settings import Request, read_request
from calib_lightning.tasks.composing import compose_command
from calib_lightning.training import Job

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
PRECISIONS = ["32-true", "bf16-mixed"] if has_bfloat16(DEVICE) else ["32-true"]
# Of a peer's DataLoader. On a CPU, its own threads already take every core.
PEER_WORKERS = min(8, (os.cpu_count() or 1) - 1) if DEVICE.type == "cuda" else 0


def start(description: str) -> list[str]:
    """Names the hardware, and returns the overrides that select the data."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, help="a copy of CIFAR-10 with 6,000 training images or more")
    root = parser.parse_args().data
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    gpu = f"{torch.cuda.get_device_name()}, " if DEVICE.type == "cuda" else ""
    print(f"\n{description.splitlines()[0]}")
    print(f"{gpu}{torch.get_num_threads()} of {os.cpu_count()} threads, torch {torch.__version__}")
    return ["data=cifar10", "data.limit_train=6000", *([f"data.root='{root.absolute()}'"] if root else [])]


def job_for(folder: Path, *overrides: str) -> tuple[Request, Job]:
    request = read_request(compose_command(overrides))
    return request, assemble_job(request, RunFolder(folder), *prepare_trainers_and_splits(request))


def now() -> float:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds(work: Callable[[], object]) -> float:
    began = now()
    work()
    return now() - began


def command(*arguments: object, cwd: Path | None = None) -> float:
    """The seconds that Python takes with these arguments."""
    run = partial(
        subprocess.run, [sys.executable, *map(str, arguments)], cwd=cwd, capture_output=True, text=True, check=True
    )
    try:
        return seconds(run)
    except subprocess.CalledProcessError as error:
        sys.exit(error.stderr)
