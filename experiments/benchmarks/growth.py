"""Time and memory for ten times the test images, and for ten times the members.

The work is to draw the members and refresh their BatchNorm, then to evaluate them clean and under two corruptions. Each
size runs in a new process. Memory is the peak above what the process held before: the GPU's if there is one.
"""

import tempfile
import threading
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import psutil
import torch
from harness import DEVICE, job_for, seconds, start

from calib_lightning.evaluation import clean_sets, corrupted_sets
from calib_lightning.evaluation.shifted import record_sets

JOB = ["method=swag", "method.predictors=[swag]", "method.calibrators=[]", "trainer.max_epochs=4"]
JOB += ["data.limit_train=1200", "corruption=[gaussian_noise,fog]", "corruption.severities=3"]
IMAGES, MEMBERS = 10_000 if DEVICE.type == "cuda" else 1024, 3


def measure(folder: Path, overrides: list[str], images: int, members: int) -> tuple[float, float, float]:
    """Seconds, the peak in bytes, and the bytes of one condition's outputs and the members' weights."""
    warnings.simplefilter("ignore")
    request, job = job_for(folder, *overrides, f"method.members={members}")
    test = replace(job.splits.test, rows=np.resize(job.splits.test.rows, images))
    job = replace(job, splits=replace(job.splits, test=test))
    eval_sets = [clean_sets(job.splits)[0], *corrupted_sets(request.corruption, job.data, job.splits)]
    request.method.train(job)
    assert test.resident is not None  # Decoded before the clock starts.

    process, peak = psutil.Process(), [0]
    before = torch.cuda.memory_allocated() if DEVICE.type == "cuda" else process.memory_info().rss

    def watch() -> None:
        while True:
            peak[0] = max(peak[0], process.memory_info().rss)
            time.sleep(0.02)

    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    else:
        threading.Thread(target=watch, daemon=True).start()
    took = seconds(lambda: record_sets(request.method.entries(job), eval_sets, job.run.records, job.inference))
    held = images * 24 * 4 + members * sum(each.nbytes for each in job.network.parameters())
    return took, (peak[0] or torch.cuda.max_memory_allocated()) - before, held


def main() -> None:
    overrides, found = [*start(__doc__), *JOB], []
    for images, members in ((IMAGES, MEMBERS), (10 * IMAGES, MEMBERS), (IMAGES, 10 * MEMBERS)):
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("spawn")) as pool:
            found.append(pool.submit(measure, Path(folder), overrides, images, members).result())
        (took, peak, held), base = found[-1], found[0]
        print(
            f"{images:,} images, {members} members: {took:.2f} s, {took / base[0]:.1f}×; peak {peak / 1e6:.0f} MB, "
            f"{(peak - base[1]) / 1e6:+.0f} MB for {(held - base[2]) / 1e6:+.0f} MB of outputs and weights",
            flush=True,
        )


if __name__ == "__main__":
    main()
