"""From Hydra's call to a task."""

import importlib
from contextlib import nullcontext

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from calib_lightning._errors import UserError
from calib_lightning.launch import devices, places
from calib_lightning.launch.workers import Order, run_workers
from calib_lightning.tasks.command_line import in_sweep

_ON_DEVICES = ("study", "train", "evaluate", "explain", "ensemble")
_TASKS = (*_ON_DEVICES, "report", "dashboard", "score", "predict", "export")


def run_task(config: DictConfig) -> object:
    # Imported only now: Lightning takes seconds, and neither --help nor a report needs it.
    return importlib.import_module(f"calib_lightning.tasks.{config.task}").run(config)


def dispatch(config: DictConfig) -> object:
    """A job with several devices gets a process for each, where Lightning would run the whole command again.

    So does every job of a sweep: its crash then ends no other job, and it leaves nothing on its GPU.
    """
    if config.task not in _TASKS:
        raise UserError(f"task={config.task} is not one of {', '.join(_TASKS)}")
    if config.task not in _ON_DEVICES:
        return run_task(config)
    trainer, started = config.trainer, places.started_by_a_launcher()
    wanted = devices.Wanted.of(trainer.accelerator, trainer.devices)
    here = places.on_this_node(wanted.count, trainer.num_nodes, started)
    if here[0].size == 1 and not in_sweep():
        return run_task(config)

    with devices.claim(wanted) if in_sweep() and not started else nullcontext(None) as gpus:
        if gpus:  # They are the only ones that the job sees.
            trainer.devices = len(gpus)
        OmegaConf.resolve(config)
        order = Order(config, HydraConfig.instance().cfg)
        return run_workers(order, here, {"CUDA_VISIBLE_DEVICES": ",".join(gpus)} if gpus else {})
