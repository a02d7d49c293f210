"""The timings of Pautsch et al.: an ensemble's training, with its members spread over this machine's devices."""

import platform
import shutil
import time
from dataclasses import replace
from itertools import product

import pandas as pd
import torch
from joblib import cpu_count

from calib_lightning.base import write_text
from calib_lightning.runs import find_runs, read_timings
from experiments.paper.scales import Timing
from experiments.paper.sweep import Sweep


def devices() -> tuple[str, int]:
    """Return the name and the number of the devices here: GPUs or, if there is none, cores."""
    if gpus := torch.cuda.device_count():
        return torch.cuda.get_device_name(), gpus
    return f"{platform.machine()} core", cpu_count(only_physical_cores=False)


def worker_counts(available: int) -> list[int]:
    """Return the powers of two below this number of devices, and the number itself."""
    return sorted({2**power for power in range(available.bit_length())} | {available})


def read_timings_table(sweep: Sweep, timing: Timing) -> pd.DataFrame:
    """Return what has been measured so far, with a row for each kind of device and number of members and workers."""
    path = sweep.out / f"{timing.folder}.csv"
    return pd.read_csv(path) if path.exists() else pd.DataFrame()


def measure_missing(sweep: Sweep, timing: Timing) -> bool:
    """Time each size of ensemble on each number of devices, unless that is done. Tell whether it succeeded."""
    device, available = devices()
    rows = read_timings_table(sweep, timing).to_dict("records")
    for members, workers in product(timing.sizes, worker_counts(available)):
        cell = {"device": device, "members": members, "workers": workers}
        if workers <= members and not any(cell.items() <= row.items() for row in rows):
            if (measured := _measure(sweep, timing, members, workers)) is None:
                return False
            rows.append(cell | measured)
            write_text(sweep.out / f"{timing.folder}.csv", pd.DataFrame(rows).to_csv(index=False))
    return True


def _measure(sweep: Sweep, timing: Timing, members: int, workers: int) -> dict[str, float] | None:
    """Return the seconds that a sweep over the members takes, and its parameters a second. None if one failed."""
    folder = sweep.out / "runs" / timing.folder
    shutil.rmtree(folder, ignore_errors=True)  # What an interrupted attempt has trained would go untimed.
    job = {timing.folder: sweep.members()[timing.folder]}
    launcher = ["hydra/launcher=joblib", f"hydra.launcher.n_jobs={workers}"]
    began = time.perf_counter()
    if not replace(sweep, launcher=launcher).run(job, f"seed=range({members})", "dry_run=false"):
        return None
    seconds = time.perf_counter() - began
    stages = [work for run in find_runs(folder) for work in read_timings(run.records).values()]
    shutil.rmtree(folder)
    return {"seconds": seconds, "parameters_per_second": sum(work.parameter_images for work in stages) / seconds}
