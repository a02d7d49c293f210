"""Training one stage with Lightning: its module, its loaders, and the callbacks around them."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from pytorch_lightning import Callback
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.utilities.exceptions import MisconfigurationException, SIGTERMException

from calib_lightning.base import (
    SIGTERM_EXIT_STATUS,
    UserError,
    copy_model,
    distributed,
    error_in_one_line,
    log,
    resolve_precision,
)
from calib_lightning.data import OrderedLoader, TrainingLoader
from calib_lightning.models import LinearProbe, make_method, networks_in, strides_over_one_pixel
from calib_lightning.training.acceleration import Accelerate
from calib_lightning.training.checkpointing import AtomicCheckpointIO, EpochCheckpoint
from calib_lightning.training.classifier import Classifier, TrainingRecipe
from calib_lightning.training.custom import FirstSteps
from calib_lightning.training.early_stopping import KeepBestEpoch, stop_by_validation_nll
from calib_lightning.training.epochs import RepeatableEpochs, StageProgress, Timekeeper, shard_weight
from calib_lightning.training.history import EpochMetrics, KeepHistory
from calib_lightning.training.learning_rate import FollowSchedule
from calib_lightning.training.stage import History, Stage

if TYPE_CHECKING:
    from calib_lightning.training.job import Job

_IMAGES_TO_STANDARDISE_BY = 50_000  # The most training images whose features standardise a linear probe's input.


def run_trainer(job: "Job", stage: Stage, callbacks: Sequence[Callback], start: Path | None) -> None:
    """Train the stage with Lightning, from the checkpoint `start` or else from its initial weights."""
    name = job.name_of(stage)
    learner = job.learner(stage)
    validation_inputs = job.validation_inputs
    checkpoint_path = job.checkpoint(stage)
    network = learner.initial().train()
    data_settings = job.data
    for part in networks_in(network):
        if isinstance(part, LinearProbe):
            part.standardise_by(next(job.training_inputs.batches(_IMAGES_TO_STANDARDISE_BY)))
            # It trains on cached features, which cannot be flipped, shifted or cropped.
            data_settings = job.data.model_copy(update={"flip": False, "shift": 0, "min_crop_area": None})
    module = (
        make_method(job.custom.config, network, learner.seed) if job.custom else (learner.module or Classifier)(network)
    )
    loss = job.options.make_loss(len(job.splits.classes), job.trainers.device)
    module._recipe = TrainingRecipe(job.options, loss, partial(_build_optimizer, job), job.class_weights)
    module._log_hyperparams = False  # The hyperparameters of a user's method would hold its network.
    transform = job.options.make_transform(job.example_inputs()) if job.options.transform else None
    training_loader = TrainingLoader(job.training_inputs, data_settings, learner.seed, transform=transform)
    # A rank with no image would leave the others waiting for it.
    validation_loader = OrderedLoader(
        validation_inputs.shard() if len(validation_inputs) >= distributed.size() else validation_inputs,
        job.inference.batch_for(module, validation_inputs.preprocessing.shape, validation_inputs.device),
    )

    history: History = []
    schedule = FollowSchedule(stage.schedule, history)
    metrics = EpochMetrics(schedule, shard_weight(training_loader))
    best_epoch = KeepBestEpoch(history)
    stage_callbacks = list(callbacks)
    if job.options.patience:
        stage_callbacks.append(stop_by_validation_nll(job.options.patience))
    if job.trainers.shows_progress:
        stage_callbacks.append(StageProgress(f"Training: {name}"))
    if job.custom:
        stage_callbacks.append(FirstSteps(module, module._recipe))
    stage_callbacks += [
        RepeatableEpochs(training_loader, module._recipe),
        Accelerate(job.speed, is_custom=job.custom is not None),
        Timekeeper(name),
        metrics,
        KeepHistory(history, metrics, lambda rows: job.on_epoch(name, stage.own(rows))),
        best_epoch,
        EpochCheckpoint(checkpoint_path, best_epoch, saves_last=not job.custom),
    ]
    trainer = job.trainers(
        precision=_training_precision(job),
        first=[schedule],  # So that a user's monitor reads the rate of this step.
        uses_every_weight=not job.custom and job.network.is_built_in,
        max_epochs=stage.until,
        callbacks=stage_callbacks,
        plugins=[AtomicCheckpointIO()],
        logger=CSVLogger(job.run.path / "logs", name=name),
        default_root_dir=job.run.path,
    )
    try:
        with suppress(SIGTERMException):  # Left alone it exits with 0, and a scheduler would think the job done.
            trainer.fit(module, training_loader, validation_loader, ckpt_path=start, weights_only=True)
    except (MisconfigurationException, ValueError) as error:
        if isinstance(error, UserError) or (metrics.has_begun and isinstance(error, ValueError)):
            raise
        # Lightning checks some of its arguments only once it sees the data.
        raise UserError(f"{type(module).__name__ if job.custom else 'trainer'}: {error_in_one_line(error)}") from error
    if trainer.received_sigterm:
        log.info("Stopped by SIGTERM. The same command goes on from the last checkpoint.")
        raise SystemExit(SIGTERM_EXIT_STATUS)
    if job.custom and (len(history) == stage.until or best_epoch.has_stopped) and trainer.is_last_batch:
        # The last epoch is saved only now, since a user's method may set weights as training ends.
        trainer.save_checkpoint(checkpoint_path, weights_only=False)


def _training_precision(job: "Job") -> str:
    """Return the Trainer's precision. `auto` avoids bfloat16 where a CPU's kernels get it wrong.

    For a strided 3×3 convolution on a map of one pixel, torch 2.14 gives a gradient of uninitialised memory. ResNet-18
    has one on images of 16 pixels.
    """
    asked, device = str(job.trainers.settings.precision), job.trainers.device
    precision = resolve_precision(asked, device)
    is_at_risk = asked == "auto" and precision == "bf16-mixed" and device.type == "cpu"
    if is_at_risk and strides_over_one_pixel(copy_model(job.network).eval(), job.example_inputs()):
        return "32-true"
    return precision


def _build_optimizer(job: "Job", module: Classifier) -> torch.optim.Optimizer:
    """Build the optimiser of `optimizer=`, with fused kernels where they are safe."""
    # Lightning will not clip for a fused optimiser, and fused SGD fails on a parameter that is used only at times.
    may_clip = module.trainer.gradient_clip_val or not module.automatic_optimization
    fused = not may_clip and all(network.is_built_in for network in networks_in(module))
    optimizer = job.optimizer.build(module, fused and module.device.type in ("cpu", "cuda"))
    if job.custom and job.optimizer.name == "sgd" and job.optimizer.momentum:
        # With its momentum in place from the start, fused SGD copes with a parameter that is used only at times.
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer
