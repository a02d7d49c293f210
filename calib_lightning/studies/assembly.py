"""From settings to a job: its images, its networks, and its access to other runs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from calib_lightning.base import UserError, checked, derive_seed, distributed, one_line
from calib_lightning.data import Splits, TrainingLoader, has_wordnet_ids, make_splits
from calib_lightning.evaluation import NamedPredictor, sample_inputs, tuning_set
from calib_lightning.models import (
    RANDOM,
    Custom,
    FrozenBackbone,
    GivenModule,
    LinearProbe,
    Network,
    add_lora,
    check_training_mode,
    fixed_images,
    inspect_model,
    is_random,
    last_linear,
    refuse_probabilities,
)
from calib_lightning.runs import IMAGES_KEY, RunFolder
from calib_lightning.studies.command import HARDWARE
from calib_lightning.studies.settings import DATA_NOT_TRAINING, UNTRAINED, RunSettings
from calib_lightning.studies.trust import require_trust
from calib_lightning.training import CustomMethod, Job, TrainerFactory, quieten_lightning

_ON_PIXELS = ("augmix", "prime", "mixup_alpha", "pgd_budget", "transform")  # Of `training.*`.

_SEEN = (
    "the pretrained weights have probably seen the validation and holdout images, which come from ImageNet's training "
    "set: calibrators then err towards confidence, and the guarantees do not hold"
)


class NetworkFactory:
    """`first` is the job's own network, and calling the factory makes others of its architecture."""

    def __init__(self, settings: RunSettings, splits: Splits, trains: bool) -> None:
        self._model, self._finetuning = settings.model, settings.model.finetuning
        _check_finetuning(settings)
        self._statistics, self._shape = _normalisation(settings, splits), splits.test.preprocessing.shape
        self._heads: list[str] = []  # All of the job's networks share this list.
        self._frozen: FrozenBackbone | None = None

        classes, is_probe = len(splits.classes), self._finetuning.finetune == "head"
        whole = self._whole(classes, 0 if is_probe else settings.seed)  # Every seed must have the same features.
        self.warnings = self._look_at(whole, settings.method.name == "pretrained", trains and not is_probe)
        if is_probe:
            self._frozen = FrozenBackbone(whole).to(splits.test.device)
        self.first = self(classes, settings.seed) if is_probe else self._adapted(whole, settings.seed)

    def __call__(self, outputs: int, seed: int) -> Network:
        if self._frozen:
            return LinearProbe(self._frozen, self._frozen.fixed_features(self._shape).shape[1], outputs).eval()
        return self._adapted(self._whole(outputs, seed), seed)

    def _adapted(self, network: Network, seed: int) -> Network:
        if self._finetuning.finetune != "lora":
            return network
        torch.manual_seed(derive_seed(seed, "lora"))
        return add_lora(network, self._finetuning.lora_rank, torch.zeros(1, *self._shape))

    def _whole(self, outputs: int, seed: int) -> Network:
        """Initial weights, tried once on blank images."""
        torch.manual_seed(derive_seed(seed, "weights"))
        network = self._model.network(outputs, *self._statistics)
        self._heads[:] = self._heads or network.heads
        network.heads = self._heads
        shape, expected = (2, *self._shape), (2, outputs)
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

    def _look_at(self, network: Network, as_it_is: bool, trains: bool) -> list[str]:
        """Finds its heads, refuses what cannot be tested soundly, and returns warnings."""
        if network.is_built_in:
            return []
        pixels = fixed_images(self._shape, torch.device("cpu"))
        found = inspect_model(network, pixels)
        network.heads[:] = found.heads
        if as_it_is:
            found.require_logits()
        if trains:
            check_training_mode(network, pixels, network.classes or 0)
        return found.warnings * (self._finetuning.finetune != "head") + [RANDOM] * is_random(network, pixels)


def _check_finetuning(settings: RunSettings) -> None:
    mode = settings.model.finetuning.finetune
    if mode != "all" and settings.method.name == "pretrained":
        raise UserError(f"model.finetune={mode} says what to train, and this model is tested as it is: give run=")
    for option in _ON_PIXELS if mode == "head" else ():
        if getattr(settings.training, option):
            raise UserError(
                f"training.{option} changes the pixels, and model.finetune=head trains on features that are computed "
                "once: use model.finetune=lora"
            )


def _normalisation(settings: RunSettings, splits: Splits) -> tuple[Sequence[float], Sequence[float]]:
    """The model's own. Only for one that starts from nothing can it be measured."""
    model, input_spec = settings.model, settings.model.input_spec()
    if isinstance(model, GivenModule):  # It takes pixels in [0, 1] as they are.
        return [0.0], [1.0]
    if input_spec.mean and input_spec.std:
        return input_spec.mean, input_spec.std
    if isinstance(model, Custom) and (model.weights or settings.data.is_audit):
        raise UserError(
            "give model.mean= and model.std=, as the model was trained with them: "
            "[0,0,0] and [1,1,1] if it takes colour pixels in [0, 1] as they are"
        )
    if settings.data.is_audit:
        raise UserError(
            f"model={model.kind} has no weights to test: give run=, or model=timm, transformers, vit or custom"
        )
    return splits.channel_statistics()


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
    require_trust(stored, run.path, host.trust_code)
    images = stored.pop(IMAGES_KEY, None)
    for group, values in (changes | {"trainer": host.trainer.model_dump(include=HARDWARE)}).items():
        stored[group] |= values
    settings = checked(RunSettings, stored | {"trust_code": host.trust_code})
    trainers, splits = prepare(settings, run)
    content = run.records.identity().training_content
    if splits.training_fingerprint != images or content not in (None, splits.training_content):
        raise UserError(f"{run.path} was trained on other images than those in {settings.data.root or 'the data'}")
    keep_trained_heads(settings, job := assemble(settings, run, trainers, splits))
    return settings, job
