"""Running a task in this process, or in workers."""

import os
from pathlib import Path

from calib_lightning.base import digest
from calib_lightning.studies import Command, Outcome
from calib_lightning.tasks.catalogue import task_for
from calib_lightning.tasks.devices import (
    DeviceRequest,
    claim_gpus,
    rank_from_launcher,
    ranks_on_this_node,
    visible_gpus,
)
from calib_lightning.tasks.workers import run_workers

_NO_TELEMETRY = {"WANDB_ERROR_REPORTING": "false", "HF_HUB_DISABLE_TELEMETRY": "1", "ORT_DISABLE_TELEMETRY": "1"}


def run_task(command: Command) -> Outcome | None:
    """Carry out a command.

    A job with several devices gets a process for each, where Lightning would run the whole command again. So does
    every job of a sweep: its crash then ends no other job, and it leaves nothing on its GPU.
    """
    for name, value in _NO_TELEMETRY.items():
        os.environ.setdefault(name, value)
    task = task_for(command)
    if not task.uses_devices:
        return task.run(_in_its_own_folder(command) if command.in_sweep and task.has_output else command)

    trainer = command.values["trainer"]
    launched_rank = rank_from_launcher()
    devices = DeviceRequest.of(trainer["accelerator"], trainer["devices"])
    ranks = ranks_on_this_node(devices.count, trainer["num_nodes"], launched_rank)
    if ranks[0].size == 1 and not command.in_sweep:
        return task.run(command)
    if launched_rank or not command.in_sweep:
        return run_workers(task, command, ranks, visible_gpus(devices.accelerator))
    with claim_gpus(devices) as gpus:
        if gpus:  # They are the only ones that the job sees.
            command = command.with_values(trainer=trainer | {"devices": len(gpus)})
        return run_workers(task, command, ranks, gpus)


def _in_its_own_folder(command: Command) -> Command:
    """Return a sweep's job with an `out=` inside the sweep's, named for what it reads and for its settings."""
    values = command.values
    if command.task == "report" and not (values["out"] and (values["runs"] or values["run"])):
        return command  # It writes into the runs' own folders.
    out = Path(str(values["out"] or "outputs"))
    source = Path(str(values["input"] or values["file"] or values["bundle"] or command.task))
    settings_digest = digest(sorted(override for override in command.overrides if not override.startswith("out=")))
    folder = out / f"{source.stem[:100]}-{settings_digest[:8]}"
    is_a_file = out.suffix.lower() in (".csv", ".onnx", ".pt2")
    return command.with_values(out=str(folder / out.name if is_a_file else folder))
