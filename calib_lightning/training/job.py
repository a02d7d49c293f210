"""One model on one data set, trained in stages that branch from each other."""

import copy
import gc
import logging
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytorch_lightning import Callback
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.utilities.exceptions import MisconfigurationException, SIGTERMException
from torch import Tensor, nn

from calib_lightning.base.errors import STOPPED, MissingTraining, UserError, one_line
from calib_lightning.data.catalogue import DataSettings
from calib_lightning.data.images import to_unit
from calib_lightning.data.loaders import OrderedLoader, TrainingLoader
from calib_lightning.data.splits import Splits
from calib_lightning.evaluation.conditions import EvaluationSet
from calib_lightning.evaluation.evaluate import NamedPredictor
from calib_lightning.evaluation.inference import InferenceSettings
from calib_lightning.models.network import Network, weights_digest
from calib_lightning.runtime import distributed
from calib_lightning.runtime.console import log
from calib_lightning.store.checkpoints import load_checkpoint
from calib_lightning.store.run import RunFolder
from calib_lightning.store.timings import set_timing
from calib_lightning.training.checkpointing import AtomicCheckpointIO, EpochCheckpoint
from calib_lightning.training.classifier import Classifier
from calib_lightning.training.optimizers import OptimizerSettings, Schedule
from calib_lightning.training.options import TrainingOptions
from calib_lightning.training.progress import StageProgress
from calib_lightning.training.speed import Accelerate, SpeedSettings
from calib_lightning.training.timing import Timekeeper, work_in
from calib_lightning.training.trainer import TrainerFactory


@dataclass(frozen=True)
class Learner:
    """What a stage trains."""

    initial: Callable[[], nn.Module]  # Makes the network afresh, with the same weights each time.
    seed: int  # Of the shuffling, augmentation and dropout.
    module: Callable[..., Classifier] = Classifier


@dataclass(frozen=True)
class Stage:
    """Training up to the end of epoch `until`, from where `parent` ends or else from the initial weights."""

    name: str
    schedule: Schedule
    until: int
    parent: "Stage | None" = None
    learner: Learner | None = None  # None is the job's network, by cross-entropy.

    def own(self, history: list[dict[str, float]]) -> list[dict[str, float]]:
        """Without the parent's epochs."""
        return history[self.parent.until if self.parent else 0 :]


@dataclass(frozen=True)
class Trained:
    """The end of a stage."""

    network: nn.Module  # Frozen, on the device.
    digest: str
    callbacks: dict[str, Any]  # Their states, by state key.
    seconds: float  # Of training, from the initial weights.


@dataclass(frozen=True)
class Job:
    run: RunFolder
    data: DataSettings
    splits: Splits
    network: Network  # The initial weights. Each stage trains a copy.
    optimizer: OptimizerSettings
    options: TrainingOptions
    trainers: TrainerFactory
    speed: SpeedSettings
    seed: int
    tuning: EvaluationSet  # The validation images, as whatever is fitted after training sees them.
    new_network: Callable[[int, int], Network]  # Of the same architecture, from its number of outputs and a seed.
    borrow: Callable[
        [Path, str, dict[str, Any]], NamedPredictor
    ]  # Another run's predictor, by name and `method.*` settings.
    on_epoch: Callable[[str, list[dict[str, float]]], None] = lambda stage, history: None

    @property
    def steps_per_epoch(self) -> int:
        return self.trainers.steps_per_epoch(len(TrainingLoader(self.splits.train, self.data, self.seed)))

    @property
    def inference(self) -> InferenceSettings:
        return InferenceSettings(self.data.eval_batch_size, self.speed.evaluation(self.trainers.settings.precision))

    def probe(self) -> Tensor:
        """Two images to try a network on."""
        return to_unit(next(self.splits.train.batches(2)))

    def finished(self, stage: Stage) -> bool:
        return self._epochs_done(stage) == stage.until

    def train(self, stage: Stage, callbacks: Callable[[], Sequence[Callback]] = list) -> None:
        """Do what is left of the stage, and of its parent."""
        if not self.finished(stage):
            self._fit(stage, callbacks())
            gc.collect()  # A Trainer is full of cycles, which would keep the optimiser and the posterior in memory.
        checkpoint, records = load_checkpoint(self._path(stage)), self.run.records
        records.write("training", (records.read("training") or {}) | {stage.name: stage.own(checkpoint["history"])})
        for name, work in work_in(checkpoint["callbacks"]).items():
            set_timing(records, f"train {name}", work)

    def trained(self, stage: Stage) -> Trained:
        if not self.finished(stage):
            raise MissingTraining(
                f"{self._path(stage)} is missing or unfinished: task=study run={self.run.path} trains it"
            )
        checkpoint = load_checkpoint(self._path(stage))
        network = self._learner(stage).initial().requires_grad_(False).eval()
        network.load_state_dict({key.removeprefix("network."): t for key, t in checkpoint["state_dict"].items()})
        weights = self.inference.identity(weights_digest(network))
        seconds = sum(work.seconds for work in work_in(checkpoint["callbacks"]).values())
        return Trained(network.to(self.trainers.device), weights, checkpoint["callbacks"], seconds)

    def _fit(self, stage: Stage, callbacks: Sequence[Callback]) -> None:
        start = None
        if done := self._epochs_done(stage):
            log.info("Resuming the %s stage after epoch %d", stage.name, done)
            start = self._path(stage)
        elif stage.parent:
            self.train(stage.parent)
            start = self._path(stage.parent)
        bars = [StageProgress(f"Training: {stage.name}")] if self.trainers.shows_progress else []
        trainer = self.trainers(
            max_epochs=stage.until,
            callbacks=[
                *callbacks,
                *bars,
                Accelerate(self.speed),
                Timekeeper(stage.name),
                EpochCheckpoint(self._path(stage)),
            ],
            plugins=[AtomicCheckpointIO()],
            logger=CSVLogger(self.run.path / "logs", name=stage.name),
            default_root_dir=self.run.path,
        )
        learner = self._learner(stage)
        module = learner.module(learner.initial().train(), self.optimizer, self.options, stage.schedule, learner.seed)
        module.on_history = lambda history: self.on_epoch(stage.name, stage.own(history))
        training, images = TrainingLoader(self.splits.train, self.data, learner.seed), self.splits.validation
        # A rank with no image would leave the others waiting for it.
        validation = OrderedLoader(
            images.shard() if len(images) >= distributed.size() else images,
            self.inference.batch_for(module, images.preprocessing.shape, images.device),
        )
        try:
            with suppress(SIGTERMException):  # Left alone it exits with 0, and a scheduler would think the job done.
                trainer.fit(module, training, validation, ckpt_path=start, weights_only=True)
        except (MisconfigurationException, ValueError) as error:
            if isinstance(error, UserError) or module.has_begun:
                raise
            # Lightning checks some of its arguments only once it sees the data.
            raise UserError(f"trainer: {one_line(error)}") from error
        if trainer.received_sigterm:
            log.info("Stopped by SIGTERM. The same command goes on from the last checkpoint.")
            raise SystemExit(STOPPED)
        if not self.finished(stage):
            raise UserError(f"the Trainer stopped the {stage.name} stage early; the same command goes on with it")

    def _learner(self, stage: Stage) -> Learner:
        return stage.learner or Learner(lambda: copy.deepcopy(self.network), self.seed)

    def _path(self, stage: Stage) -> Path:
        return self.run.checkpoints / f"{stage.name}.ckpt"

    def _epochs_done(self, stage: Stage) -> int:
        path = self._path(stage)
        return len(load_checkpoint(path)["history"]) if path.exists() else 0


def quieten_lightning() -> None:
    """Drop Lightning's banners and tips, which it would repeat for every stage. Real warnings stay."""
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for message in (".*smaller than the logging interval", ".*LeafSpec", "The `srun` command is available"):
        warnings.filterwarnings("ignore", message)
