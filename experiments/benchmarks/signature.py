"""The signature recipe's training step and its 30-member evaluation, against bare PyTorch loops in bfloat16.

The bare step is ViT-B/16 with fused AdamW on 32 images that are already on the device. Ours is an epoch's time over its
steps, with loading, augmentation and the schedule, and then with both posteriors collecting. The bare evaluation takes
resized images through 30 networks, 128 at a time. Weights are random. On a CPU all of it is shrunk.
"""

import copy
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from harness import DEVICE, job_for, seconds, start
from torch.nn import functional
from training import Clock

from calib_lightning.base import progress
from calib_lightning.data import to_unit
from calib_lightning.evaluation import predict_chunks
from calib_lightning.methods.baseline import baseline_stage
from calib_lightning.predictors import Members, Predictor
from calib_lightning.training import Job

SIDE, STEPS, MEMBERS, IMAGES = (224, 100, 30, 1024) if DEVICE.type == "cuda" else (32, 2, 2, 128)
BATCH = 32


def bare_step(job: Job) -> float:
    model = copy.deepcopy(job.network.backbone).to(DEVICE).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    pixels, labels = torch.randn(BATCH, 3, SIDE, SIDE, device=DEVICE), torch.arange(BATCH, device=DEVICE) % 10

    def epoch() -> None:
        for _ in range(STEPS):
            with torch.autocast(DEVICE.type, torch.bfloat16):
                loss = functional.cross_entropy(model(pixels), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    epoch()
    return seconds(epoch) / STEPS


def our_step(job: Job, collectors) -> float:
    clock = Clock()
    job.train(replace(baseline_stage(job), name="timed", collectors=collectors), lambda: [clock])
    job.checkpoint(replace(baseline_stage(job), name="timed")).unlink()
    return clock.epochs[-1] / STEPS


@torch.no_grad()
def evaluation(job: Job) -> tuple[float, float]:
    """Returns the seconds of the bare loop, and ours."""
    network = copy.deepcopy(job.network).to(DEVICE).eval().requires_grad_(False)
    members = [copy.deepcopy(network) for _ in range(MEMBERS)]
    pixels = to_unit(job.splits.train.first(IMAGES).at_once())
    resized = network.normalised(pixels)

    def bare(count: int = IMAGES) -> None:
        with torch.autocast(DEVICE.type, torch.bfloat16):
            for batch in resized[:count].split(128):
                torch.stack([member.backbone(batch).float().softmax(1) for member in members]).mean(0).cpu()

    def ours(count: int = IMAGES) -> None:
        predict_chunks([Predictor(Members(members))], [pixels[:count]], job.inference, progress(None, "", disable=True))

    bare(128)
    ours(128)
    return seconds(bare), seconds(ours)


def main() -> None:
    settings = [*start(__doc__), "model.pretrained=false", f"model.image_size={SIDE}", "trainer.precision=bf16-mixed"]
    settings += ["trainer.max_epochs=2", "method.start=0", "method.rank=2", f"method.batch_size={min(10, STEPS)}"]
    settings += ["+trainer.limit_val_batches=0", "+trainer.enable_progress_bar=false"]
    with tempfile.TemporaryDirectory() as folder:
        request, job = job_for(Path(folder), "+experiment=vit_cifar100_swagbm", *settings)
        images = replace(job.splits.train, rows=np.resize(job.splits.train.rows, max(IMAGES, STEPS * BATCH)))
        stepping = replace(job, splits=replace(job.splits, train=images.first(STEPS * BATCH)))
        bare, alone = bare_step(job), our_step(stepping, None)
        collecting = our_step(stepping, request.method.stages(stepping)[-1].collectors)
        print(f"A step: bare {1000 * bare:.1f} ms; ours {1000 * alone:.1f} ms, {alone / bare:.2f}×;", end=" ")
        print(f"collecting {1000 * collecting:.1f} ms, {collecting / bare:.2f}×", flush=True)
        bare, ours = evaluation(replace(job, splits=replace(job.splits, train=images)))
        print(f"{MEMBERS} members on {IMAGES} images: bare {bare:.2f} s; ours {ours:.2f} s, {ours / bare:.2f}×")


if __name__ == "__main__":
    main()
