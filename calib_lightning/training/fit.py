"""One call of `Trainer.fit`: a stage's module, loaders and callbacks, put together."""

import logging
import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from pytorch_lightning import Callback
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.utilities.exceptions import MisconfigurationException, SIGTERMException

from calib_lightning.base.errors import STOPPED, UserError, one_line
from calib_lightning.data.loaders import OrderedLoader, TrainingLoader
from calib_lightning.models.frozen import LinearProbe
from calib_lightning.models.method_network import make_method
from calib_lightning.models.network import networks_in
from calib_lightning.runtime import distributed
from calib_lightning.runtime.console import log
from calib_lightning.training.checkpointing import AtomicCheckpointIO, EpochCheckpoint
from calib_lightning.training.classifier import Classifier, Recipe
from calib_lightning.training.custom import FirstSteps
from calib_lightning.training.epochs import RepeatableEpochs, shard_weight
from calib_lightning.training.history import EpochMetrics, History, KeepHistory
from calib_lightning.training.learning_rate import FollowSchedule
from calib_lightning.training.progress import StageProgress
from calib_lightning.training.speed import Accelerate
from calib_lightning.training.stage import Stage
from calib_lightning.training.timing import Timekeeper

if TYPE_CHECKING:
    from calib_lightning.training.job import Job

_STANDARDISED_BY = 50_000  # Training images.


def fit(job: "Job", stage: Stage, callbacks: Sequence[Callback], start: Path | None) -> None:
    """Trains the stage from the checkpoint `start`, or else from its initial weights."""
    learner, images, path = job.learner(stage), job.validation_inputs, job.checkpoint(stage)
    network = learner.initial().train()
    augmentation = job.data
    for probe in (each for each in networks_in(network) if isinstance(each, LinearProbe)):
        probe.standardise_by(next(job.training_inputs.batches(_STANDARDISED_BY)))
        augmentation = job.data.model_copy(update={"flip": False, "shift": 0, "min_crop_area": None})
    module = make_method(job.custom.config, network, learner.seed) if job.custom else learner.module(network)
    loss = job.options.make_loss(len(job.splits.classes), job.trainers.device)
    module._recipe = Recipe(job.options, loss, partial(_optimizer, job), job.class_weights)
    module._log_hyperparams = False  # A method's would hold its network.
    transform = job.options.make_transform(job.example_inputs()) if job.options.transform else None
    training = TrainingLoader(job.training_inputs, augmentation, learner.seed, transform=transform)
    # A rank with no image would leave the others waiting for it.
    validation = OrderedLoader(
        images.shard() if len(images) >= distributed.size() else images,
        job.inference.batch_for(module, images.preprocessing.shape, images.device),
    )

    history: History = []
    schedule = FollowSchedule(stage.schedule, history)
    metrics = EpochMetrics(schedule, shard_weight(training))
    trainer = job.trainers(
        first=[schedule],  # So that a user's monitor reads the rate of this step.
        uses_every_weight=not job.custom and job.network.is_built_in,
        max_epochs=stage.until,
        callbacks=[
            *callbacks,
            *([StageProgress(f"Training: {stage.name}")] if job.trainers.shows_progress else []),
            *([FirstSteps(module, module._recipe)] if job.custom else []),
            RepeatableEpochs(training, module._recipe),
            Accelerate(job.speed, job.custom is not None),
            Timekeeper(stage.name),
            metrics,
            KeepHistory(history, metrics, lambda rows: job.on_epoch(stage.name, stage.own(rows))),
            EpochCheckpoint(path, saves_last=not job.custom),
        ],
        plugins=[AtomicCheckpointIO()],
        logger=CSVLogger(job.run.path / "logs", name=stage.name),
        default_root_dir=job.run.path,
    )
    try:
        with suppress(SIGTERMException):  # Left alone it exits with 0, and a scheduler would think the job done.
            trainer.fit(module, training, validation, ckpt_path=start, weights_only=True)
    except (MisconfigurationException, ValueError) as error:
        if isinstance(error, UserError) or (metrics.has_begun and isinstance(error, ValueError)):
            raise
        # Lightning checks some of its arguments only once it sees the data.
        raise UserError(f"{type(module).__name__ if job.custom else 'trainer'}: {one_line(error)}") from error
    if trainer.received_sigterm:
        log.info("Stopped by SIGTERM. The same command goes on from the last checkpoint.")
        raise SystemExit(STOPPED)
    if job.custom and len(history) == stage.until and trainer.is_last_batch:
        trainer.save_checkpoint(path, weights_only=False)  # Only now, since a method may set weights as training ends.


def _optimizer(job: "Job", module: Classifier) -> torch.optim.Optimizer:
    # Lightning will not clip for a fused optimiser, and fused SGD fails on a parameter that is used only at times.
    may_clip = module.trainer.gradient_clip_val or not module.automatic_optimization
    fused = not may_clip and all(each.is_built_in for each in networks_in(module))
    optimizer = job.optimizer.build(module, fused and module.device.type in ("cpu", "cuda"))
    if job.custom and job.optimizer.name == "sgd" and job.optimizer.momentum:
        for parameter in (each for group in optimizer.param_groups for each in group["params"]):
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)  # Which lifts that limit.
    return optimizer


def quieten_lightning() -> None:
    """Drop Lightning's banners and tips, which it would repeat for every stage. Real warnings stay."""
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for message in (
        ".*smaller than the logging interval",
        ".*LeafSpec",
        "Attribute 'network' ",  # About a method's save_hyperparameters(), which no checkpoint of ours keeps.
        "The `srun` command is available",
        "Detected call of `lr_scheduler.step",  # After resuming, the optimiser's step came in the process before.
    ):
        warnings.filterwarnings("ignore", message)
