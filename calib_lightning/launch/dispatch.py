"""Running a task in this process, or in workers."""

from dataclasses import replace

from omegaconf import OmegaConf

from calib_lightning.base.errors import UserError
from calib_lightning.launch import devices, ranks
from calib_lightning.launch.workers import run_workers
from calib_lightning.tasks.config import escaped
from calib_lightning.tasks.invocation import Invocation

_WITH_A_DRY_RUN = ("study", "train", "evaluate")
_ON_DEVICES = (*_WITH_A_DRY_RUN, "explain", "distill", "ensemble")
_TASKS = (*_ON_DEVICES, "report", "dashboard", "score", "predict", "monitor", "export", "calibrate")


def dispatch(job: Invocation) -> object:
    """A job with several devices gets a process for each, where Lightning would run the whole command again.

    So does every job of a sweep: its crash then ends no other job, and it leaves nothing on its GPU.
    """
    if job.config.task not in _TASKS:
        raise UserError(f"task={job.config.task} is not one of {', '.join(_TASKS)}")
    if job.config.dry_run is True and job.config.task not in _WITH_A_DRY_RUN:
        raise UserError(f"task={job.config.task} has no dry run: that is for {', '.join(_WITH_A_DRY_RUN)}")
    if job.config.task not in _ON_DEVICES:
        return job.run()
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
