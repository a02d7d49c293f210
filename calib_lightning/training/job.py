"""One model on one data set, trained in stages that branch from each other."""

import gc
import logging
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback
from pytorch_lightning.callbacks import EarlyStopping
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.utilities.exceptions import MisconfigurationException, SIGTERMException
from torch import Tensor, nn

from calib_lightning.base import (
    SIGTERM_EXIT_STATUS,
    MissingTraining,
    Stopwatch,
    UserError,
    copy_model,
    digest,
    distributed,
    error_in_one_line,
    load_tensors,
    log,
    resolve_precision,
)
from calib_lightning.data import DataSettings, Images, OrderedLoader, Splits, TrainingLoader, to_unit
from calib_lightning.evaluation import (
    EvaluationSet,
    InferenceSettings,
    NamedPredictor,
    function_digest,
    network_inputs,
    sample_inputs,
)
from calib_lightning.models import (
    LinearProbe,
    MethodNetwork,
    Network,
    make_method,
    networks_in,
    strides_over_one_pixel,
    weights_digest,
)
from calib_lightning.runs import RunFolder, add_timing, load_checkpoint, set_timing
from calib_lightning.training.checkpointing import AtomicCheckpointIO, EpochCheckpoint
from calib_lightning.training.classifier import Classifier, TrainingRecipe
from calib_lightning.training.custom import CustomMethod, FirstSteps
from calib_lightning.training.early_stopping import (
    STOPPED_EARLY,
    KeepBestEpoch,
    check_early_stopping,
    stop_by_validation_nll,
)
from calib_lightning.training.epochs import RepeatableEpochs, StageProgress, Timekeeper, read_stage_work, shard_weight
from calib_lightning.training.history import EpochMetrics, History, KeepHistory
from calib_lightning.training.optimizers import CustomOptimizer, OptimizerSettings
from calib_lightning.training.options import TrainingOptions
from calib_lightning.training.schedules import CustomScheduler, FollowSchedule, SchedulerSettings
from calib_lightning.training.speed import Accelerate, SpeedSettings
from calib_lightning.training.stage import Learner, Stage, TrainedStage
from calib_lightning.training.trainer import TrainerFactory

_IMAGES_TO_STANDARDISE_BY = 50_000  # The most training images whose features standardise a linear probe's input.


@dataclass(frozen=True)
class Job:
    """Everything that a method needs to train and fit its predictors: the data, the network and the run's settings."""

    run: RunFolder
    data: DataSettings
    splits: Splits
    network: Network  # The initial weights. Each stage trains a copy.
    optimizer: OptimizerSettings
    scheduler: SchedulerSettings
    options: TrainingOptions
    trainers: TrainerFactory
    speed: SpeedSettings
    seed: int
    tuning: EvaluationSet  # The validation images, as whatever is fitted after training sees them.
    new_network: Callable[[int, int], Network]  # Of the same architecture, from its number of outputs and a seed.
    # Gives a predictor of another run, from its folder, its name and its `method.*` settings.
    borrow: Callable[[Path, str, dict[str, Any]], NamedPredictor]
    baseline: str  # The name of the predictor that plain training gives.
    name: str | None  # What the user calls the run's own predictor.
    tta: str | None  # The test-time augmentation that each predictor also gets a variant with.
    adapt: bool  # Whether each also gets one that adapts to the test images.
    custom: CustomMethod | None  # The user's own training method.
    scores: dict[str, dict[str, Any]]  # The user's own uncertainty scores: by name, a `_target_` and its arguments.
    is_random: bool  # Whether the model answers the same image differently from call to call.
    warnings: list[str]  # About the data and the model.
    on_epoch: Callable[[str, History], None] = lambda stage, history: None
    fold: int | None = None  # If it trains one fold's model of a cross-validation.

    def folds(self) -> Iterator["Job"]:
        """Yield the job of each fold or, without cross-validation, this one."""
        if not self.splits.folds:
            yield self
            return
        for fold in range(self.splits.folds.count):
            splits = self.splits.of_fold(fold)
            inputs = digest(self.tuning.inputs, fold)
            tuning = replace(
                self.tuning, inputs=inputs, size=len(splits.validation), load=partial(replace, splits.validation)
            )
            yield replace(self, splits=splits, tuning=tuning, fold=fold)

    def name_of(self, stage: Stage) -> str:
        """Return the name of the stage's checkpoint, history and timing."""
        return stage.name if self.fold is None else f"{stage.name}_fold{self.fold + 1}"

    @property
    def batches_per_epoch(self) -> int:
        return self.trainers.batches_per_epoch(len(TrainingLoader(self.splits.train, self.data, self.seed)))

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.batches_per_epoch / self.trainers.batches_per_step)

    @property
    def inference(self) -> InferenceSettings:
        return InferenceSettings(self.data.eval_batch_size, self.speed.evaluation(self.trainers.settings.precision))

    @property
    def class_weights(self) -> Tensor | None:
        weights = self.options.weights_of_classes(self.splits.train.labels, self.splits.classes)
        return None if weights is None else weights.to(self.trainers.device)

    def example_inputs(self) -> Tensor:
        """Return two training images to try the network on, or their features if it has a frozen backbone."""
        return sample_inputs(self.network, self.splits.train, 2)

    @cached_property
    def training_inputs(self) -> Images:
        """The training images, or their features if the network has a frozen backbone."""
        return self._inputs_in_training_precision(self.splits.train)

    @cached_property
    def validation_inputs(self) -> Images:
        """The validation images, or their features if the network has a frozen backbone."""
        return self._inputs_in_training_precision(self.splits.validation)

    def tuning_chunks(self, as_pixels: bool = False) -> Iterable[Tensor]:
        """Return the images of `tuning` in chunks: as features if the backbone is frozen, unless `as_pixels` is set."""
        if self.network.frozen_backbone and not as_pixels:
            return [self._tuning_features]
        return map(to_unit, self.tuning.chunks(self.splits.validation))

    def compute_features(self) -> None:
        """Cache the frozen backbone's features. Each rank computes its share, and then reads the others'."""
        stopwatch = Stopwatch()
        for images in (self.training_inputs, self.validation_inputs):
            _ = images.shard().resident
        add_timing(self.run.records, "features", stopwatch.lap())
        distributed.broadcast(None)  # Wait for the other ranks.

    def check_custom_parts(self) -> None:
        """Try the user's own loss, class weights, transform, optimiser, scheduler and early stopping."""
        self.options.make_loss(len(self.splits.classes), self.trainers.device)
        _ = self.class_weights  # This refuses a list of the wrong length.
        if self.options.patience or self.trainers.trial.early_stopping_callbacks:
            check_early_stopping(self.trainers.trial, logs_more=self.custom is not None)
        if self.options.transform:
            self.options.make_transform(self.example_inputs())
        if isinstance(self.optimizer, CustomOptimizer) or isinstance(self.scheduler, CustomScheduler):
            optimizer = self.optimizer.build(copy_model(self.network), fused=False)
            if isinstance(self.scheduler, CustomScheduler):
                self.scheduler.build(optimizer)

    def finished(self, stage: Stage) -> bool:
        """Tell whether the stage's checkpoint has all of its epochs, or early stopping has ended it."""
        path = self.checkpoint(stage)
        return self.epochs_done(stage) == stage.until or (path.exists() and STOPPED_EARLY in load_checkpoint(path))

    def stops_early(self) -> bool:
        """Tell whether `training.patience`, `trainer.callbacks` or the user's method asks for early stopping."""
        callbacks: Any = []
        if self.custom:
            callbacks = make_method(self.custom.config, copy_model(self.network), self.seed).configure_callbacks()
        callbacks = [
            *self.trainers.trial.early_stopping_callbacks,
            *(callbacks if isinstance(callbacks, Sequence) else [callbacks]),
        ]
        return bool(self.options.patience) or any(isinstance(callback, EarlyStopping) for callback in callbacks)

    def train(self, stage: Stage, callbacks: Callable[[], Sequence[Callback]] = list) -> None:
        """Train what is left of the stage and its parent, and record the history and timings.

        `callbacks` makes further callbacks, for this stage alone.
        """
        if not self.finished(stage):
            make_collectors = stage.collectors or list
            self._train_remaining_epochs(stage, [*make_collectors(), *callbacks()])
            gc.collect()  # A Trainer is full of cycles, which would keep the optimiser and the posterior in memory.
            if self.has_foreign_code:
                # Loading the network records its outputs, by which a later change to its code is noticed.
                distributed.rank_zero_first(lambda: self.trained(stage))
        checkpoint = load_checkpoint(self.checkpoint(stage))
        records = self.run.records
        histories = records.read("training") or {}
        records.write("training", histories | {self.name_of(stage): stage.own(checkpoint["history"])})
        for name, work in read_stage_work(checkpoint["callbacks"]).items():
            set_timing(records, f"train {name}", work)

    def trained(self, stage: Stage) -> TrainedStage:
        """Load the end of a stage from its checkpoint, or raise `MissingTraining` if it is unfinished."""
        if not self.finished(stage):
            raise MissingTraining(
                f"{self.checkpoint(stage)} is missing or unfinished: task=study run={self.run.path} trains it"
            )
        checkpoint = load_checkpoint(self.checkpoint(stage))
        network = self._restore_network(self.learner(stage), checkpoint["state_dict"])
        seconds = sum(work.seconds for work in read_stage_work(checkpoint["callbacks"]).values())
        identity = self.inference.identity(self._checked_digest(network))
        return TrainedStage(network, identity, checkpoint["callbacks"], seconds)

    def trained_method(self, stage: Stage) -> Classifier:
        """Load the user's whole `Classifier` from the end of a stage, on the device."""
        assert self.custom is not None
        learner = self.learner(stage)
        method = make_method(self.custom.config, learner.initial(), learner.seed)
        load_tensors(method, load_checkpoint(self.checkpoint(stage))["state_dict"])
        return method.eval().to(self.trainers.device)

    def untrained(self, learner: Learner) -> nn.Module:
        """Build the learner's network with its initial weights, and with the layers that it has after training."""
        network = learner.initial()
        if self.custom and not self.custom.keeps_network:
            assert isinstance(network, Network)
            return MethodNetwork(self.custom.config, network, learner.seed)
        return network

    @property
    def has_foreign_code(self) -> bool:
        """Whether it predicts through code that may change between two commands."""
        return not self.network.is_built_in or bool(self.custom and not self.custom.keeps_network)

    def learner(self, stage: Stage) -> Learner:
        """Return what the stage trains, which by default is a copy of the job's network with the job's seed."""
        return stage.learner or Learner(lambda: copy_model(self.network), self.seed)

    def checkpoint(self, stage: Stage) -> Path:
        """Return the path of the stage's checkpoint, which may not exist yet."""
        return self.run.checkpoints / f"{self.name_of(stage)}.ckpt"

    def epochs_done(self, stage: Stage) -> int:
        """Count the epochs in the stage's checkpoint, its parent's included. Without a checkpoint there are none."""
        path = self.checkpoint(stage)
        return len(load_checkpoint(path)["history"]) if path.exists() else 0

    @cached_property
    def _tuning_features(self) -> Tensor:
        """The frozen backbone's features [N, D] of the images of `tuning`."""
        backbone = self.network.frozen_backbone
        images = self.splits.validation
        inference = self.inference
        assert backbone is not None
        if self.tuning.change is None:
            return network_inputs(backbone, images, inference).at_once()
        return torch.cat([inference.run(backbone, to_unit(chunk)) for chunk in self.tuning.chunks(images)])

    def _inputs_in_training_precision(self, images: Images) -> Images:
        """Return the images, or a frozen backbone's features of them, which `speed.eval_precision` must not change."""
        precision = SpeedSettings().evaluation(self.trainers.settings.precision)
        return network_inputs(self.network.frozen_backbone, images, replace(self.inference, precision=precision))

    def _checked_digest(self, network: nn.Module) -> str:
        """Return the digest of the network's weights. Refuse it if they give other outputs than they did before."""
        weights = weights_digest(network)
        if not self.has_foreign_code or self.is_random:
            return weights
        if function_digest(network, weights, self.run.records, self.splits.test, self.inference.identity) != weights:
            raise self._code_changed_error("with the same weights, it gives other outputs")
        return weights

    def _code_changed_error(self, how: str) -> UserError:
        what = "code or frozen backbone" if self.network.frozen_backbone else "code"
        return UserError(
            f"the model's {what} has changed since {self.run.path} was trained ({how}): "
            "restore it, or train again with another out= in place of this folder"
        )

    def _restore_network(self, learner: Learner, state: dict[str, Tensor]) -> nn.Module:
        """Build the learner's network from a `Classifier`'s state dict, frozen and on the device."""
        network = self.untrained(learner)
        try:
            if isinstance(network, MethodNetwork):
                load_tensors(network.backbone, state)
            else:
                network_state = {
                    key.removeprefix("network."): tensor for key, tensor in state.items() if key.startswith("network.")
                }
                load_tensors(network, network_state)
        except RuntimeError as error:
            raise self._code_changed_error(f"{error_in_one_line(error):.300}") from error
        network.requires_grad_(False).eval().to(self.trainers.device)
        if isinstance(network, MethodNetwork):
            network.measure(self.example_inputs())
        return network

    def _train_remaining_epochs(self, stage: Stage, callbacks: Sequence[Callback]) -> None:
        """Train from the stage's checkpoint, or else from the end of its parent, or else from the initial weights."""
        start = None
        if epochs_done := self.epochs_done(stage):
            log.info("Resuming the %s stage after epoch %d", self.name_of(stage), epochs_done)
            start = self.checkpoint(stage)
        elif stage.parent:
            self.train(stage.parent)
            start = self.checkpoint(stage.parent)
        if self.has_foreign_code:  # So that it does not go on as another model.
            self._checked_digest(self.untrained(self.learner(stage)).eval().to(self.trainers.device))
        if self.network.frozen_backbone:
            self.compute_features()
        _run_trainer(self, stage, callbacks, start)
        if not self.finished(stage):
            raise UserError(
                f"the Trainer stopped the {self.name_of(stage)} stage early; the same command goes on with it"
            )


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


def _run_trainer(job: Job, stage: Stage, callbacks: Sequence[Callback], start: Path | None) -> None:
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
    module = make_method(job.custom.config, network, learner.seed) if job.custom else learner.module(network)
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


def _training_precision(job: Job) -> str:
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


def _build_optimizer(job: Job, module: Classifier) -> torch.optim.Optimizer:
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
