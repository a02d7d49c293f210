"""From settings to a job: its images, its network, and its access to other runs."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from calib_lightning.base.errors import UserError, one_line
from calib_lightning.base.hashing import derive_seed
from calib_lightning.base.validation import checked
from calib_lightning.data.images import to_unit
from calib_lightning.data.loaders import TrainingLoader
from calib_lightning.data.splits import Splits, make_splits
from calib_lightning.evaluation.plan import NamedPredictor
from calib_lightning.evaluation.tuning import tuning_set
from calib_lightning.models.catalogue import Custom
from calib_lightning.models.network import Network, refuse_probabilities
from calib_lightning.runtime import distributed
from calib_lightning.store.run import IMAGES_KEY, RunFolder
from calib_lightning.tasks.overrides import HARDWARE
from calib_lightning.tasks.settings import DATA_NOT_TRAINING, RunSettings
from calib_lightning.training.custom import CustomMethod
from calib_lightning.training.fit import quieten_lightning
from calib_lightning.training.job import Job
from calib_lightning.training.trainer import TrainerFactory

_UNTRAINED = ("pretrained", "selected_ensemble")


def prepare(settings: RunSettings) -> tuple[TrainerFactory, Splits]:
    quieten_lightning()
    trainers = TrainerFactory(settings.trainer)
    if settings.data.is_audit and settings.method.name not in _UNTRAINED:
        raise UserError(
            f"data.calibration is for a model that is tested as it is, and method={settings.method.name} trains"
        )
    return trainers, make_splits(settings.data, trainers.device, settings.model.input_spec())


def assemble(settings: RunSettings, run: RunFolder, trainers: TrainerFactory, splits: Splits) -> Job:
    if settings.training.pgd_budget and str(settings.trainer.precision).endswith("16-true"):
        raise UserError("training.pgd_budget needs pixels finer than 16 bits: use a mixed trainer.precision")
    is_split = distributed.size() > 1 and settings.method.name not in _UNTRAINED
    if is_split and TrainingLoader(splits.train, settings.data, 0).batch_size < 2 * distributed.size():
        raise UserError(
            f"data.batch_size is split over the {distributed.size()} devices, and each needs 2 images or more"
        )
    new_network = partial(_network, settings, splits, _normalisation(settings, splits))

    def borrow(path: Path, predictor: str, method: dict[str, Any]) -> NamedPredictor:
        data = settings.data.model_dump(mode="json", include=DATA_NOT_TRAINING)
        other, job = reopen(RunFolder(path), settings, {"data": data, "method": method})
        with job.run.locked():
            return other.method.entry(job, predictor)

    network = new_network(len(splits.classes), settings.seed)
    custom = None
    if config := settings.method.custom_class:
        custom = CustomMethod.tried_on(config, network, to_unit(next(splits.train.batches(3))), len(splits.classes))
    return Job(
        run=run,
        data=settings.data,
        splits=splits,
        network=network,
        optimizer=settings.optimizer,
        scheduler=settings.scheduler,
        options=settings.training,
        trainers=trainers,
        speed=settings.speed,
        seed=settings.seed,
        tuning=tuning_set(splits.validation, settings.method.tune_on),
        new_network=new_network,
        borrow=borrow,
        baseline=settings.baseline,
        name=settings.name,
        custom=custom,
    )


def reopen(run: RunFolder, host: RunSettings, changes: dict[str, dict[str, Any]]) -> tuple[RunSettings, Job]:
    """Another run, on the hardware of `host`, with `changes` to groups of its settings."""
    stored = run.read_study()
    images = stored.pop(IMAGES_KEY, None)
    for group, values in (changes | {"trainer": host.trainer.model_dump(include=HARDWARE)}).items():
        stored[group] |= values
    settings = checked(RunSettings, stored)
    trainers, splits = prepare(settings)
    if splits.training_fingerprint != images:
        raise UserError(f"{run.path} was trained on other images than those in {settings.data.root or 'the data'}")
    return settings, assemble(settings, run, trainers, splits)


def _normalisation(settings: RunSettings, splits: Splits) -> tuple[Sequence[float], Sequence[float]]:
    """The model's own. Only for one that starts from nothing can it be measured."""
    model, input_spec = settings.model, settings.model.input_spec()
    if input_spec.mean and input_spec.std:
        return input_spec.mean, input_spec.std
    if isinstance(model, Custom) and (model.weights or settings.data.is_audit):
        raise UserError(
            "give model.mean= and model.std=, as the model was trained with them: "
            "[0,0,0] and [1,1,1] if it takes colour pixels in [0, 1] as they are"
        )
    if settings.data.is_audit:
        raise UserError(f"model={model.kind} has no weights to test: give run=, or model=timm, vit or custom")
    return splits.channel_statistics()


def _network(
    settings: RunSettings, splits: Splits, statistics: tuple[Sequence[float], Sequence[float]], outputs: int, seed: int
) -> Network:
    """Initial weights, tried once on blank images."""
    torch.manual_seed(derive_seed(seed, "weights"))
    network = settings.model.network(outputs, *statistics)
    shape, expected = (2, *splits.train.preprocessing.shape), (2, outputs)
    try:
        with torch.no_grad():
            logits = network.eval()(torch.zeros(shape))
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"the model cannot take images of shape {shape[1:]}: {one_line(error)}") from error
    if (found := tuple(getattr(logits, "shape", ()))) != expected:
        what = f"shape {found}" if found else f"a {type(logits).__name__}"
        hint = "; if the data lacks some of its classes, data.classes lists them all" * (found[1:] > expected[1:])
        raise UserError(
            f"for 2 images and num_classes={outputs} the model must return logits {expected}, not {what}{hint}"
        )
    refuse_probabilities(logits)
    return network
