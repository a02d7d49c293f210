"""Saying what a posterior will take, and refusing before training if it cannot fit."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import torch

from calib_lightning.base.errors import UserError
from calib_lightning.predictors.members import RESIDENT_SHARE
from calib_lightning.runtime.console import log
from calib_lightning.runtime.resources import format_bytes, free_memory
from calib_lightning.training.job import Job

_REMEDY = (
    "lower method.rank, set method.half_precision=true or (on a GPU) method.offload=true, "
    "cover fewer weights with model.finetune=lora or method.parameters=[…] (such as the last blocks and the head), "
    "or collect fewer posteriors (one method.batch_size, or method=swag)"
)


@dataclass(frozen=True)
class Footprint:
    """In bytes."""

    posterior: float
    members: float
    offloaded: float  # The part of the posterior that is in main memory whatever the device.


def check_footprint(job: Job, footprint: Footprint) -> None:
    """Activations are not counted: they depend on the batch size, and a lack of room for them shows at once."""
    weights = sum(parameter.nbytes for parameter in job.network.parameters())
    trained = sum(parameter.nbytes for parameter in job.network.parameters() if parameter.requires_grad)
    saved = weights + trained * job.optimizer.state_vectors
    offloaded = 0 if job.trainers.device.type == "cpu" else footprint.offloaded
    memory, have_memory = footprint.posterior - offloaded + saved + trained, free_memory(job.trainers.device)
    # Three stages, the last with the posterior and twice over while it is replaced. Later, members may spill,
    # and the bundles hold the posterior again.
    largest = saved + footprint.posterior
    spilled = max(0, footprint.members - RESIDENT_SHARE * have_memory)
    disk = 2 * saved + largest + max(largest, spilled + weights + footprint.posterior)
    written = sum(path.stat().st_size for path in job.run.checkpoints.glob("*.ckpt"))
    have_disk = shutil.disk_usage(_nearest_existing(job.run.path)).free + written

    needs_memory = f"{format_bytes(memory)} of {job.trainers.device.type} memory ({format_bytes(have_memory)} free)"
    needs_disk = f"{format_bytes(disk)} of disk ({format_bytes(have_disk)} free)"
    log.info(
        "Posterior: %s. With the model it needs %s and %s.", format_bytes(footprint.posterior), needs_memory, needs_disk
    )
    if memory > have_memory:
        raise UserError(f"the posterior cannot fit, as training needs {needs_memory}: {_REMEDY}")
    if offloaded > free_memory(torch.device("cpu")):
        raise UserError(f"the offloaded deviations need {format_bytes(offloaded)} of main memory: {_REMEDY}")
    if disk > have_disk:
        fewer = "lower method.members, " if spilled > largest else ""
        raise UserError(f"the run needs {needs_disk}: choose another out=, {fewer}{_REMEDY}")


def _nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if folder.exists())
