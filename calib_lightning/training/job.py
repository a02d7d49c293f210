"""One model on one data set, trained in stages that branch from each other."""

import gc
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback
from torch import Tensor, nn

from calib_lightning.base.copying import copy_model, load_tensors
from calib_lightning.base.errors import MissingTraining, UserError, one_line
from calib_lightning.data.catalogue import DataSettings
from calib_lightning.data.images import Images, to_unit
from calib_lightning.data.loaders import TrainingLoader
from calib_lightning.data.splits import Splits
from calib_lightning.evaluation.conditions import EvaluationSet
from calib_lightning.evaluation.features import inputs_for, sample_inputs
from calib_lightning.evaluation.identity import function_digest
from calib_lightning.evaluation.inference import InferenceSettings
from calib_lightning.evaluation.plan import NamedPredictor
from calib_lightning.models.method_network import MethodNetwork
from calib_lightning.models.network import Network, weights_digest
from calib_lightning.runtime import distributed
from calib_lightning.runtime.console import log
from calib_lightning.runtime.work import Stopwatch
from calib_lightning.store.checkpoints import load_checkpoint
from calib_lightning.store.run import RunFolder
from calib_lightning.store.timings import add_timing, set_timing
from calib_lightning.training.custom import CustomMethod
from calib_lightning.training.fit import fit
from calib_lightning.training.history import History
from calib_lightning.training.optimizers import CustomOptimizer, OptimizerSettings
from calib_lightning.training.options import TrainingOptions
from calib_lightning.training.schedules import CustomScheduler, SchedulerSettings
from calib_lightning.training.speed import SpeedSettings
from calib_lightning.training.stage import Learner, Stage, Trained
from calib_lightning.training.timing import work_in
from calib_lightning.training.trainer import TrainerFactory


@dataclass(frozen=True)
class Job:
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
    is_random: bool  # Whether the model answers the same image differently from call to call.
    warnings: list[str]  # About the data and the model.
    on_epoch: Callable[[str, History], None] = lambda stage, history: None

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
        """A few images to try a network on, as it takes them."""
        return sample_inputs(self.network, self.splits.train, 2)

    @cached_property
    def training_inputs(self) -> Images:
        """The training images, or their features if the network has a frozen backbone."""
        return self._as_trained_on(self.splits.train)

    @cached_property
    def validation_inputs(self) -> Images:
        return self._as_trained_on(self.splits.validation)

    def tuning_chunks(self, as_pixels: bool = False) -> Iterable[Tensor]:
        """The images of `tuning`, by default as the network takes them."""
        if self.network.frozen_backbone and not as_pixels:
            return [self._tuning_features]
        return map(to_unit, self.tuning.chunks(self.splits.validation))

    @cached_property
    def _tuning_features(self) -> Tensor:
        frozen, images, inference = self.network.frozen_backbone, self.splits.validation, self.inference
        assert frozen is not None
        if self.tuning.change is None:
            return inputs_for(frozen, images, inference).at_once()
        return torch.cat([inference.run(frozen, to_unit(chunk)) for chunk in self.tuning.chunks(images)])

    def _as_trained_on(self, images: Images) -> Images:
        precision = SpeedSettings().evaluation(self.trainers.settings.precision)
        return inputs_for(self.network.frozen_backbone, images, replace(self.inference, precision=precision))

    def compute_features(self) -> None:
        """Each rank computes its share, and then finds the others' in the cache."""
        stopwatch = Stopwatch()
        for images in (self.training_inputs, self.validation_inputs):
            _ = images.shard().resident
        add_timing(self.run.records, "features", stopwatch.lap())
        distributed.broadcast(None)

    def check_custom_parts(self) -> None:
        """Tries the user's own loss, class weights, transform, optimiser and scheduler, before any training."""
        self.options.make_loss(len(self.splits.classes), self.trainers.device)
        _ = self.class_weights
        if self.options.transform:
            self.options.make_transform(self.example_inputs())
        if isinstance(self.optimizer, CustomOptimizer) or isinstance(self.scheduler, CustomScheduler):
            optimizer = self.optimizer.build(copy_model(self.network), fused=False)
            if isinstance(self.scheduler, CustomScheduler):
                self.scheduler.build(optimizer)

    def finished(self, stage: Stage) -> bool:
        return self.epochs_done(stage) == stage.until

    def train(self, stage: Stage, callbacks: Callable[[], Sequence[Callback]] = list) -> None:
        """Does what is left of the stage, with these further callbacks, and of its parent."""
        if not self.finished(stage):
            self._fit(stage, [*(stage.collectors or list)(), *callbacks()])
            gc.collect()  # A Trainer is full of cycles, which would keep the optimiser and the posterior in memory.
            if self.has_foreign_code:
                distributed.rank_zero_first(lambda: self.trained(stage))  # Which notes how it behaves.
        checkpoint, records = load_checkpoint(self.checkpoint(stage)), self.run.records
        records.write("training", (records.read("training") or {}) | {stage.name: stage.own(checkpoint["history"])})
        for name, work in work_in(checkpoint["callbacks"]).items():
            set_timing(records, f"train {name}", work)

    def trained(self, stage: Stage) -> Trained:
        if not self.finished(stage):
            raise MissingTraining(
                f"{self.checkpoint(stage)} is missing or unfinished: task=study run={self.run.path} trains it"
            )
        checkpoint = load_checkpoint(self.checkpoint(stage))
        network = self._restored(self.learner(stage), checkpoint["state_dict"])
        seconds = sum(work.seconds for work in work_in(checkpoint["callbacks"]).values())
        return Trained(network, self.inference.identity(self._unchanged(network)), checkpoint["callbacks"], seconds)

    def untrained(self, learner: Learner) -> nn.Module:
        """With the layers that it has after training."""
        network = learner.initial()
        if self.custom and not self.custom.keeps_network:
            assert isinstance(network, Network)
            return MethodNetwork(self.custom.config, network, learner.seed)
        return network

    @property
    def has_foreign_code(self) -> bool:
        """Whether it predicts through code that may change between two commands."""
        return not self.network.is_built_in or bool(self.custom and not self.custom.keeps_network)

    def _unchanged(self, network: nn.Module) -> str:
        """The digest of its weights. It must compute with them what it did before."""
        weights, test = weights_digest(network), self.splits.test
        if not self.has_foreign_code or self.is_random:
            return weights
        if function_digest(network, weights, self.run.records, test, self.inference.identity) != weights:
            raise self._changed("with the same weights, it gives other outputs")
        return weights

    def _changed(self, how: str) -> UserError:
        what = "code or frozen backbone" if self.network.frozen_backbone else "code"
        return UserError(
            f"the model's {what} has changed since {self.run.path} was trained ({how}): "
            "restore it, or train again with another out= in place of this folder"
        )

    def _restored(self, learner: Learner, state: dict[str, Tensor]) -> nn.Module:
        network = self.untrained(learner)
        try:
            if isinstance(network, MethodNetwork):
                load_tensors(network.backbone, state)
            else:
                load_tensors(
                    network, {key.partition(".")[2]: t for key, t in state.items() if key.startswith("network.")}
                )
        except RuntimeError as error:
            raise self._changed(f"{one_line(error):.300}") from error
        network.requires_grad_(False).eval().to(self.trainers.device)
        if isinstance(network, MethodNetwork):
            network.measure(self.example_inputs())
        return network

    def _fit(self, stage: Stage, callbacks: Sequence[Callback]) -> None:
        start = None
        if done := self.epochs_done(stage):
            log.info("Resuming the %s stage after epoch %d", stage.name, done)
            start = self.checkpoint(stage)
        elif stage.parent:
            self.train(stage.parent)
            start = self.checkpoint(stage.parent)
        if self.has_foreign_code:  # So that it does not go on as another model.
            self._unchanged(self.untrained(self.learner(stage)).eval().to(self.trainers.device))
        if self.network.frozen_backbone:
            self.compute_features()
        fit(self, stage, callbacks, start)
        if not self.finished(stage):
            raise UserError(f"the Trainer stopped the {stage.name} stage early; the same command goes on with it")

    def learner(self, stage: Stage) -> Learner:
        return stage.learner or Learner(lambda: copy_model(self.network), self.seed)

    def checkpoint(self, stage: Stage) -> Path:
        return self.run.checkpoints / f"{stage.name}.ckpt"

    def epochs_done(self, stage: Stage) -> int:
        path = self.checkpoint(stage)
        return len(load_checkpoint(path)["history"]) if path.exists() else 0
