"""One model on one data set, trained in stages that branch from each other.

Lightning takes seconds to import, so only a stage that is left to train does that.
"""

import gc
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from calib_lightning.base import (
    MissingTraining,
    Stopwatch,
    UserError,
    copy_model,
    digest,
    distributed,
    error_in_one_line,
    lasting_imports,
    load_tensors,
    log,
)
from calib_lightning.data import DataSettings, Images, Splits, TrainingLoader, to_unit
from calib_lightning.evaluation import (
    EvaluationSet,
    InferenceSettings,
    NamedPredictor,
    function_digest,
    network_inputs,
    sample_inputs,
)
from calib_lightning.models import (
    MethodNetwork,
    Network,
    make_method,
    weights_digest,
)
from calib_lightning.runs import RunFolder, add_timing, load_checkpoint, set_timing
from calib_lightning.training.optimizers import CustomOptimizer, OptimizerSettings
from calib_lightning.training.options import TrainingOptions
from calib_lightning.training.schedules import CustomScheduler, SchedulerSettings
from calib_lightning.training.speed import SpeedSettings
from calib_lightning.training.stage import STOPPED_EARLY, History, Learner, Stage, TrainedStage, read_stage_work
from calib_lightning.training.trainer import TrainerFactory

if TYPE_CHECKING:
    from pytorch_lightning import Callback

    from calib_lightning.training.classifier import Classifier
    from calib_lightning.training.custom import CustomMethod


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
    custom: "CustomMethod | None"  # The user's own training method.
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
        if self.options.patience or self.trainers.stops_early:
            from calib_lightning.training.early_stopping import check_early_stopping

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
        if self.options.patience or self.trainers.stops_early:
            return True
        return self.custom is not None and self.custom.stops_early(self.network, self.seed)

    def train(self, stage: Stage, callbacks: Callable[[], Sequence["Callback"]] = list) -> None:
        """Train what is left of the stage and its parent, and record the history and timings.

        `callbacks` makes further callbacks, for this stage alone.
        """
        if not self.finished(stage):
            self._train_remaining_epochs(stage, callbacks)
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

    def trained_method(self, stage: Stage) -> "Classifier":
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

    def _train_remaining_epochs(self, stage: Stage, callbacks: Callable[[], Sequence["Callback"]]) -> None:
        """Train from the stage's checkpoint, or else from the end of its parent, or else from the initial weights."""
        with lasting_imports():
            from calib_lightning.training.fitting import run_trainer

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
        make_collectors = stage.collectors or list
        run_trainer(self, stage, [*make_collectors(), *callbacks()], start)
        if not self.finished(stage):
            raise UserError(
                f"the Trainer stopped the {self.name_of(stage)} stage early; the same command goes on with it"
            )
