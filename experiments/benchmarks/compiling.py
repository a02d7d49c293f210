"""The default CNN with and without `torch.compile`, in training and in evaluation, from an empty cache of kernels.

Training is the median over three epochs of 5,100 images, after the first. Evaluation is that of ten members on 1,024
images, as the median of five turns each.
"""

import os
import statistics
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from harness import DEVICE, job_for, seconds, start
from training import Clock

from calib_lightning.base import keep_freed_memory
from calib_lightning.methods.baseline import baseline_stage
from calib_lightning.models import find_batchnorm_folds, fold_batchnorm
from calib_lightning.training import Job


def train(folder: Path, data: list[str], compiles: bool) -> tuple[Job, list[float]]:
    settings = "method=sgd", "trainer.max_epochs=4", f"speed.compile={compiles}", "+trainer.enable_progress_bar=false"
    (_, job), clock = job_for(folder / str(compiles), *data, *settings), Clock()
    job.train(baseline_stage(job), lambda: [clock])
    return job, clock.epochs


@torch.no_grad()
def evaluate(job: Job) -> None:
    networks = (job.new_network(10, seed).requires_grad_(False).to(DEVICE) for seed in range(10))
    members, pixels = (
        [fold_batchnorm(each, find_batchnorm_folds(each)) for each in networks],
        torch.rand(1024, 3, 32, 32, device=DEVICE),
    )

    def run(compiles: bool) -> list[torch.Tensor]:
        inference = replace(job.inference, batch_size=128, compiles=compiles)
        return [inference.run(member, pixels) for member in members]

    first, turns = (
        seconds(partial(run, True)),
        [[seconds(partial(run, each)) for each in (False, True)] for _ in range(5)],
    )
    eager, fast = map(statistics.median, zip(*turns, strict=True))
    gap = (torch.stack(run(True)) - torch.stack(run(False))).abs().max()
    print(f"Evaluation: {10_240 / eager:.0f} and {10_240 / fast:.0f} passes a second, {eager / fast:.2f}×")
    print(f"    after {first - fast:.1f} s of compiling; logits differ by {gap:.1e}")


def main() -> None:
    keep_freed_memory()
    data = start(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder
        (job, plain), (_, compiled) = (train(Path(folder), data, each) for each in (False, True))
        eager, fast = (statistics.median(each[1:]) for each in (plain, compiled))
        print(f"An epoch: {eager:.2f} and {fast:.2f} s, {eager / fast:.2f}×")
        print(f"    after {compiled[0] - fast:.1f} s of compiling")
        evaluate(job)


if __name__ == "__main__":
    main()
