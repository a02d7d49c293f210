"""From settings to a job: its images, its network, and its access to other runs."""

from pathlib import Path
from typing import Any

from calib_lightning.base.errors import UserError
from calib_lightning.base.validation import checked
from calib_lightning.data.classes import has_wordnet_ids
from calib_lightning.data.loaders import TrainingLoader
from calib_lightning.data.splits import Splits, make_splits
from calib_lightning.evaluation.features import sample_inputs
from calib_lightning.evaluation.plan import NamedPredictor
from calib_lightning.evaluation.tuning import tuning_set
from calib_lightning.models.inspection import RANDOM
from calib_lightning.models.network import last_linear
from calib_lightning.runtime import distributed
from calib_lightning.store.run import IMAGES_KEY, RunFolder
from calib_lightning.tasks.networks import NetworkFactory
from calib_lightning.tasks.overrides import HARDWARE
from calib_lightning.tasks.settings import DATA_NOT_TRAINING, UNTRAINED, RunSettings
from calib_lightning.tasks.trust import require_trust
from calib_lightning.training.custom import CustomMethod
from calib_lightning.training.fit import quieten_lightning
from calib_lightning.training.job import Job
from calib_lightning.training.trainer import TrainerFactory

_SEEN = (
    "the pretrained weights have probably seen the validation and holdout images, which come from ImageNet's training "
    "set: calibrators then err towards confidence, and the guarantees do not hold"
)


def prepare(
    settings: RunSettings, run: RunFolder | None = None, try_objects: bool = False
) -> tuple[TrainerFactory, Splits]:
    """Returns the trainers and the images. What the `run` has decided about copies of its images stands.

    With `try_objects`, those that `trainer.*` names are built now, and not only once training needs them.
    """
    quieten_lightning()
    trainers = TrainerFactory(settings.trainer, try_objects)
    if settings.data.is_audit and settings.method.name not in UNTRAINED:
        raise UserError(
            f"data.calibration is for a model that is tested as it is, and method={settings.method.name} trains"
        )
    return trainers, make_splits(
        settings.data,
        trainers.device,
        settings.model.input_spec(),
        settings.model.class_names() or _earlier_classes(settings, run),
        run.records.identity().twins if run else None,
    )


def _earlier_classes(settings: RunSettings, run: RunFolder | None) -> list[str]:
    """Returns the names that a run of release 0.1 gave to a table's classes, where it spelt `042` as `42`."""
    is_earlier = (
        run is not None and settings.data.name == "csv" and not settings.data.is_audit and run.has_earlier_defaults()
    )
    return run.records.about().classes if run and is_earlier else []


def assemble(
    settings: RunSettings, run: RunFolder, trainers: TrainerFactory, splits: Splits, trains: bool = False
) -> Job:
    if settings.training.pgd_budget and str(settings.trainer.precision).endswith("16-true"):
        raise UserError("training.pgd_budget needs pixels finer than 16 bits: use a mixed trainer.precision")
    is_split = distributed.size() > 1 and settings.method.name not in UNTRAINED
    if is_split and TrainingLoader(splits.train, settings.data, 0).batch_size < 2 * distributed.size():
        raise UserError(
            f"data.batch_size is split over the {distributed.size()} devices, and each needs 2 images or more"
        )
    new_network = NetworkFactory(settings, splits, trains)

    def borrow(path: Path, predictor: str, method: dict[str, Any]) -> NamedPredictor:
        data = settings.data.model_dump(mode="json", include=DATA_NOT_TRAINING)
        other, job = reopen(RunFolder(path), settings, {"data": data, "method": method})
        with job.run.locked():
            return other.method.entry(job, predictor)

    network = new_network.first
    warnings = [*splits.warnings, *new_network.warnings, *[_SEEN] * _was_pretrained_on(settings, splits)]
    custom = None
    if config := settings.method.custom_class:
        custom = CustomMethod.tried_on(config, network, sample_inputs(network, splits.train, 3), len(splits.classes))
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
        tta=settings.tta,
        adapt=settings.adapt,
        custom=custom,
        is_random=RANDOM in warnings,
        warnings=warnings,
    )


def _was_pretrained_on(settings: RunSettings, splits: Splits) -> bool:
    """Whether the model has published weights, and images of ImageNet's training set back its guarantees."""
    is_published = getattr(settings.model, "pretrained", False) and settings.method.name not in UNTRAINED
    return is_published and (settings.data.name == "imagenet" or has_wordnet_ids(splits.parts))


def keep_trained_heads(settings: RunSettings, job: Job) -> None:
    """Where training has depended on which layer is the head, that stays. Format 1 took the last linear one."""
    if (settings.method.name == "mc_dropout" or settings.optimizer.head_lr_factor != 1) and job.run.has_checkpoints():
        stored, usual = job.run.records.identity().heads, last_linear(job.network.backbone)
        job.network.heads[:] = [usual] * (usual is not None) if stored is None else stored  # type: ignore[list-item]


def reopen(run: RunFolder, host: RunSettings, changes: dict[str, dict[str, Any]]) -> tuple[RunSettings, Job]:
    """Another run, on the hardware of `host`, with `changes` to groups of its settings."""
    stored = run.read_study()
    require_trust(stored, run.path)
    images = stored.pop(IMAGES_KEY, None)
    for group, values in (changes | {"trainer": host.trainer.model_dump(include=HARDWARE)}).items():
        stored[group] |= values
    settings = checked(RunSettings, stored)
    trainers, splits = prepare(settings, run)
    content = run.records.identity().training_content
    if splits.training_fingerprint != images or content not in (None, splits.training_content):
        raise UserError(f"{run.path} was trained on other images than those in {settings.data.root or 'the data'}")
    keep_trained_heads(settings, job := assemble(settings, run, trainers, splits))
    return settings, job
