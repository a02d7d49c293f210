"""Running a task in this process, or in workers."""

from dataclasses import replace
from pathlib import Path

from omegaconf import OmegaConf

from calib_lightning.base.errors import UserError
from calib_lightning.base.hashing import digest
from calib_lightning.launch import devices, ranks
from calib_lightning.launch.workers import run_workers
from calib_lightning.tasks.config import escaped
from calib_lightning.tasks.invocation import Invocation

_WITH_A_DRY_RUN = ("study", "train", "evaluate")
_ON_DEVICES = (*_WITH_A_DRY_RUN, "explain", "distill", "ensemble")
_WITH_AN_OUTPUT = ("report", "dashboard", "score", "predict", "monitor", "export", "calibrate")
_TASKS = (*_ON_DEVICES, *_WITH_AN_OUTPUT, "cache")


def dispatch(job: Invocation) -> object:
    """A job with several devices gets a process for each, where Lightning would run the whole command again.

    So does every job of a sweep: its crash then ends no other job, and it leaves nothing on its GPU.
    """
    if job.config.task not in _TASKS:
        raise UserError(f"task={job.config.task} is not one of {', '.join(_TASKS)}")
    if job.config.dry_run is True and job.config.task not in _WITH_A_DRY_RUN:
        raise UserError(f"task={job.config.task} has no dry run: that is for {', '.join(_WITH_A_DRY_RUN)}")
    if job.config.task not in _ON_DEVICES:
        return (_in_its_own_folder(job) if job.in_sweep and job.config.task in _WITH_AN_OUTPUT else job).run()
    trainer, started = job.config.trainer, ranks.started_by_a_launcher()
    request = devices.DeviceRequest.of(trainer.accelerator, trainer.devices)
    here = ranks.on_this_node(request.count, trainer.num_nodes, started)
    if here[0].size == 1 and not job.in_sweep:
        return job.run()

    # Resolved here, where Hydra's own resolvers work. What is then left of "${" is text.
    values = OmegaConf.to_container(job.config, resolve=True)
    job = replace(job, config=OmegaConf.create(escaped(values)))
    trainer = job.config.trainer
    if started or not job.in_sweep:
        return run_workers(job, here, devices.visible_gpus(request.accelerator))
    with devices.claim(request) as gpus:
        if gpus:  # They are the only ones that the job sees.
            trainer.devices = len(gpus)
        return run_workers(job, here, gpus)


def _in_its_own_folder(job: Invocation) -> Invocation:
    """Returns a sweep's job with an `out=` inside the sweep's, named for what it reads and for its settings."""
    values = OmegaConf.to_container(job.config, resolve=True)
    assert isinstance(values, dict)
    if values["task"] == "report" and not (values["out"] and (values["runs"] or values["run"])):
        return job  # It writes into the runs' own folders.
    out = Path(str(values["out"] or "outputs"))
    read = Path(str(values["input"] or values["file"] or values["bundle"] or values["task"]))
    settings = digest(sorted(each for each in job.overrides if not each.startswith("out=")))
    folder = out / f"{read.stem[:100]}-{settings[:8]}"
    is_a_file = out.suffix.lower() in (".csv", ".onnx", ".pt2")
    values["out"] = str(folder / out.name if is_a_file else folder)
    return replace(job, config=OmegaConf.create(escaped(values)))
