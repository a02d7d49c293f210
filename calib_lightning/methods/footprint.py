"""Saying what a posterior will take, and refusing before training if it cannot fit."""

import shutil
from dataclasses import dataclass

import torch
from torch import nn

from calib_lightning.base import (
    UserError,
    copy_model,
    distributed,
    format_bytes,
    free_memory,
    is_main_memory,
    log,
    nearest_existing_path,
)
from calib_lightning.predictors import MEMBERS_MEMORY_SHARE, activation_bytes
from calib_lightning.training import Job

_USABLE_SHARE = 0.8  # Of a device's free memory. The rest is for validation, libraries' workspaces and fragmentation.
_SMALLER_POSTERIOR_REMEDY = (
    "lower method.rank, set method.half_precision=true or (on a GPU) method.offload=true, "
    "cover fewer weights with model.finetune=lora or method.parameters=[…] (such as the last blocks and the head), "
    "or collect fewer posteriors (one method.batch_size, or method=swag)"
)


@dataclass(frozen=True)
class MemoryFootprint:
    """What a method holds beside its network's weights, gradients and optimiser, in bytes."""

    posterior: float
    members: float
    offloaded: float  # The part of the posterior that is in main memory whatever the device.
    activations: float = 0  # Of a training step beside the posterior.

    def posterior_on(self, device: torch.device) -> float:
        """Return the bytes of the posterior that take up the device's memory."""
        return self.posterior if is_main_memory(device) else self.posterior - self.offloaded

    def resident_members(self, device: torch.device) -> float:
        """Return the bytes of the members that stay in the device's memory."""
        return min(self.members, MEMBERS_MEMORY_SHARE * free_memory(device))

    def paged_members(self, device: torch.device) -> float:
        """Return the bytes of the members that go to the disk. Every rank pages members of its own."""
        return distributed.size() * max(0, self.members - self.resident_members(device))


def weight_bytes(module: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in module.parameters())


def measure_step_activations(job: Job) -> float:
    """Measure the bytes that a training step keeps on a GPU. Main memory can swap, so there they are not counted."""
    device = job.trainers.device
    if is_main_memory(device):
        return 0
    with job.inference.autocast(device):
        per_image = activation_bytes(copy_model(job.network).eval().to(device), job.example_inputs()[0])
    return per_image * job.options.view_count * min(job.data.batch_size, len(job.splits.train)) / distributed.size()


def crowds_the_device(job: Job, footprint: MemoryFootprint) -> bool:
    """Tell whether training with this footprint would leave too little of a GPU's memory free."""
    device = job.trainers.device
    return not is_main_memory(device) and _training_bytes(job, footprint) > _USABLE_SHARE * free_memory(device)


def check_footprint(job: Job, footprint: MemoryFootprint) -> None:
    """Log the memory and disk that a run with this posterior needs, and refuse the run if it cannot fit."""
    device = job.trainers.device
    offloaded = footprint.posterior - footprint.posterior_on(device)
    memory_needed = _training_bytes(job, footprint)
    memory_free = free_memory(device)

    # Three stages have checkpoints, the last with the posterior and twice over while it is replaced. Later, members
    # may be paged to the disk, and the bundles hold the posterior again.
    plain_checkpoint = _checkpoint_bytes(job)
    collection_checkpoint = plain_checkpoint + footprint.posterior
    paged_members = footprint.paged_members(device)
    after_training = paged_members + weight_bytes(job.network) + footprint.posterior
    disk_needed = 2 * plain_checkpoint + collection_checkpoint + max(collection_checkpoint, after_training)
    already_written = sum(path.stat().st_size for path in job.run.checkpoints.glob("*.ckpt"))
    disk_free = shutil.disk_usage(nearest_existing_path(job.run.path)).free + already_written

    memory_text = f"{format_bytes(memory_needed)} of {device.type} memory ({format_bytes(memory_free)} free)"
    if offloaded:
        memory_text += f", {format_bytes(offloaded)} of main memory for the deviations,"
    disk_text = f"{format_bytes(disk_needed)} of disk ({format_bytes(disk_free)} free)"
    log.info(
        "Posterior: %s. With the model it needs %s and %s.", format_bytes(footprint.posterior), memory_text, disk_text
    )
    if memory_needed > memory_free:
        raise UserError(f"the posterior cannot fit, as training needs {memory_text}: {_SMALLER_POSTERIOR_REMEDY}")
    if offloaded > free_memory(torch.device("cpu")):
        raise UserError(
            f"the offloaded deviations need {format_bytes(offloaded)} of main memory: {_SMALLER_POSTERIOR_REMEDY}"
        )
    if disk_needed > disk_free:
        fewer_members = "lower method.members, " if paged_members > collection_checkpoint else ""
        raise UserError(f"the run needs {disk_text}: choose another out=, {fewer_members}{_SMALLER_POSTERIOR_REMEDY}")


def _checkpoint_bytes(job: Job) -> int:
    """Return the bytes of the weights and the optimiser's state."""
    return weight_bytes(job.network) + _gradient_bytes(job) * job.optimizer.state_vectors


def _gradient_bytes(job: Job) -> int:
    return sum(parameter.nbytes for parameter in job.network.parameters() if parameter.requires_grad)


def _training_bytes(job: Job, footprint: MemoryFootprint) -> float:
    """Return the bytes that training takes on the device, with the posterior."""
    network = _checkpoint_bytes(job) + _gradient_bytes(job)
    return network + footprint.activations + footprint.posterior_on(job.trainers.device)
