"""From settings to a job: its images, its networks, and its access to other runs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from calib_lightning import training
from calib_lightning.base import (
    MEMBERS_OWN_SCORES,
    UserError,
    check_settings,
    derive_seed,
    distributed,
    error_in_one_line,
)
from calib_lightning.data import Splits, TrainingLoader, has_wordnet_ids, make_splits
from calib_lightning.evaluation import NamedPredictor, sample_inputs, tuning_set
from calib_lightning.models import (
    RANDOM_MODEL_WARNING,
    CustomArchitecture,
    FrozenBackbone,
    GivenModule,
    LinearProbe,
    Network,
    add_lora,
    check_training_mode,
    fingerprint_images,
    inspect_model,
    is_random,
    refuse_probabilities,
)
from calib_lightning.runs import IMAGES_KEY, RunFolder
from calib_lightning.studies.command import TRAINER_HARDWARE_KEYS
from calib_lightning.studies.settings import DATA_KEYS_NOT_AFFECTING_TRAINING, UNTRAINED_METHODS, RunSettings
from calib_lightning.studies.trust import require_trust
from calib_lightning.studies.upgrade import earlier_classes, keep_trained_heads
from calib_lightning.training import Job, TrainerFactory

# The keys of `training.*` that change the pixels.
_PIXEL_OPTIONS = ("augmix", "prime", "mixup_alpha", "pgd_budget", "transform")

_LEAKAGE_WARNING = (
    "the pretrained weights have probably seen the validation and holdout images, which come from ImageNet's training "
    "set: calibrators then err towards confidence, and nothing is guaranteed"
)


class NetworkFactory:
    """The maker of a job's networks. `first` is the job's own, and a call makes another of its architecture."""

    def __init__(self, settings: RunSettings, splits: Splits, trains: bool) -> None:
        self._model = settings.model
        self._finetuning = settings.model.finetuning
        _check_finetuning(settings)
        self._statistics = _normalisation(settings, splits)
        self._shape = splits.test.preprocessing.shape
        self._heads: list[str] = []  # All of the job's networks share this list.
        self._frozen: FrozenBackbone | None = None

        classes = len(splits.classes)
        is_probe = self._finetuning.finetune == "head"
        whole = self._build_whole(classes, 0 if is_probe else settings.seed)  # Every seed must have the same features.
        self.warnings = self._inspect(whole, settings.method.name == "pretrained", trains and not is_probe)
        if is_probe:
            self._frozen = FrozenBackbone(whole).to(splits.test.device)
        self.first = self(classes, settings.seed) if is_probe else self._with_lora_if_chosen(whole, settings.seed)

    def __call__(self, outputs: int, seed: int) -> Network:
        if self._frozen:
            return LinearProbe(self._frozen, self._frozen.fixed_features(self._shape).shape[1], outputs).eval()
        return self._with_lora_if_chosen(self._build_whole(outputs, seed), seed)

    def _with_lora_if_chosen(self, network: Network, seed: int) -> Network:
        if self._finetuning.finetune != "lora":
            return network
        torch.manual_seed(derive_seed(seed, "lora"))
        return add_lora(network, self._finetuning.lora_rank, torch.zeros(1, *self._shape))

    def _build_whole(self, outputs: int, seed: int) -> Network:
        """Build the whole network with its initial weights, and try it once on blank images."""
        torch.manual_seed(derive_seed(seed, "weights"))
        network = self._model.network(outputs, *self._statistics)
        self._heads[:] = self._heads or network.heads
        network.heads = self._heads
        shape = (2, *self._shape)
        expected = (2, outputs)
        try:
            with torch.no_grad():
                logits = network.eval()(torch.zeros(shape))
        except (RuntimeError, AssertionError) as error:
            raise UserError(f"the model cannot take images of shape {shape[1:]}: {error_in_one_line(error)}") from error
        actual = tuple(getattr(logits, "shape", ()))
        if actual != expected:
            returned = f"shape {actual}" if actual else f"a {type(logits).__name__}"
            hint = ""
            if actual[1:] > expected[1:]:
                hint = "; if the data lacks some of its classes, data.classes lists them all"
            raise UserError(
                f"for 2 images and num_classes={outputs} the model must return logits {expected}, not {returned}{hint}"
            )
        refuse_probabilities(logits)
        return network

    def _inspect(self, network: Network, is_tested_as_it_is: bool, trains: bool) -> list[str]:
        """Find the network's heads, refuse one that cannot be tested soundly, and return warnings."""
        if network.is_built_in:
            return []
        is_probe = self._finetuning.finetune == "head"
        pixels = fingerprint_images(self._shape, torch.device("cpu"))
        if is_probe:  # With its features cached, these are most of its backbone's passes.
            pixels = pixels[:1]
        inspection = inspect_model(network, pixels)
        network.heads[:] = inspection.heads
        if is_tested_as_it_is:
            inspection.require_logits()
        if trains:
            check_training_mode(network, pixels, network.classes or 0)
        warnings = [] if is_probe else list(inspection.warnings)
        if is_random(network, pixels):
            warnings.append(RANDOM_MODEL_WARNING)
        return warnings


def prepare_trainers_and_splits(
    settings: RunSettings, run: RunFolder | None = None, try_objects: bool = False
) -> tuple[TrainerFactory, Splits]:
    """Return the trainers and the split images. What the `run` has decided about duplicate images stands.

    With `try_objects`, the objects that `trainer.*` names are built now, and not only once training needs them.
    """
    trainers = TrainerFactory(settings.trainer, try_objects)
    if settings.data.is_audit and settings.method.name not in UNTRAINED_METHODS:
        raise UserError(
            f"data.calibration is for a model that is tested as it is, and method={settings.method.name} trains"
        )
    if settings.data.folds:
        _check_cross_validation(settings)
    return trainers, make_splits(
        settings.data,
        trainers.device,
        settings.model.input_spec(),
        settings.model.class_names() or earlier_classes(settings, run),
        run.records.identity().twins if run else None,
    )


def assemble_job(
    settings: RunSettings, run: RunFolder, trainers: TrainerFactory, splits: Splits, trains: bool = False
) -> Job:
    """Build the job and its first network. With `trains`, that network's training mode is checked too."""
    if settings.training.pgd_budget and str(settings.trainer.precision).endswith("16-true"):
        raise UserError("training.pgd_budget needs pixels finer than 16 bits: use a mixed trainer.precision")
    splits_batches = distributed.size() > 1 and settings.method.name not in UNTRAINED_METHODS
    if splits_batches and TrainingLoader(splits.train, settings.data, 0).batch_size < 2 * distributed.size():
        raise UserError(
            f"data.batch_size is split over the {distributed.size()} devices, and each needs 2 images or more"
        )
    new_network = NetworkFactory(settings, splits, trains)

    def borrow(path: Path, predictor: str, method: dict[str, Any]) -> NamedPredictor:
        """Return a predictor of the run at `path`, with these changes to its method's settings."""
        data = settings.data.model_dump(mode="json", include=DATA_KEYS_NOT_AFFECTING_TRAINING)
        other_settings, other_job = reopen_run(RunFolder(path), settings, {"data": data, "method": method})
        with other_job.run.locked():
            return other_settings.method.entry(other_job, predictor)

    network = new_network.first
    warnings = [*splits.warnings, *new_network.warnings]
    if was_pretrained_on_holdout(settings, splits):
        warnings.append(_LEAKAGE_WARNING)
    custom = None
    if config := settings.method.custom_class:
        training.quieten_lightning()
        pixels = sample_inputs(network, splits.train, 3)
        custom = training.CustomMethod.tried_on(config, network, pixels, len(splits.classes))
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
        scores={name: score.config for name, score in settings.custom_scores.items()},
        is_random=RANDOM_MODEL_WARNING in warnings,
        warnings=warnings,
    )


def reopen_run(run: RunFolder, host: RunSettings, changes: dict[str, dict[str, Any]]) -> tuple[RunSettings, Job]:
    """Return a stored run's settings and job, on the hardware of `host` and with `changes` to groups of settings."""
    stored = run.read_study()
    require_trust(stored, run.path, host.trust_code)
    images = stored.pop(IMAGES_KEY, None)
    for group, values in (changes | {"trainer": host.trainer.model_dump(include=TRAINER_HARDWARE_KEYS)}).items():
        stored[group] |= values
    settings = check_settings(RunSettings, stored | {"trust_code": host.trust_code})
    trainers, splits = prepare_trainers_and_splits(settings, run)
    content = run.records.identity().training_content
    if splits.training_fingerprint != images or content not in (None, splits.training_content):
        raise UserError(f"{run.path} was trained on other images than those in {settings.data.root or 'the data'}")
    job = assemble_job(settings, run, trainers, splits)
    keep_trained_heads(settings, job)
    return settings, job


def _check_cross_validation(settings: RunSettings) -> None:
    """Refuse what would be fitted on the images that it is judged by, or could not carry over to the folds' mean."""
    if settings.method.name in UNTRAINED_METHODS or settings.data.is_audit:
        raise UserError("data.folds trains a model for each fold, and this command trains none")
    if settings.needs_reference:
        raise UserError(
            f"{settings.needs_reference} is fitted on one model's training images, so it takes no data.folds"
        )
    if settings.abstention.score in MEMBERS_OWN_SCORES:
        raise UserError(
            f"abstention.score={settings.abstention.score} has another scale in the folds' mean than in one fold's "
            "model, so it takes no data.folds: use one_minus_confidence or entropy"
        )


def _check_finetuning(settings: RunSettings) -> None:
    """Refuse a `model.finetune` that does not go with the method or with the training options."""
    mode = settings.model.finetuning.finetune
    if mode != "all" and settings.method.name == "pretrained":
        raise UserError(f"model.finetune={mode} says what to train, and this model is tested as it is: give run=")
    if mode != "head":
        return
    for option in _PIXEL_OPTIONS:
        if getattr(settings.training, option):
            raise UserError(
                f"training.{option} changes the pixels, and model.finetune=head trains on features that are computed "
                "once: use model.finetune=lora"
            )


def _normalisation(settings: RunSettings, splits: Splits) -> tuple[Sequence[float], Sequence[float]]:
    """Return the model's mean and std. They are measured on the data only for a model that trains from scratch."""
    model = settings.model
    input_spec = model.input_spec()
    if isinstance(model, GivenModule):  # It takes pixels in [0, 1] as they are.
        return [0.0], [1.0]
    if input_spec.mean and input_spec.std:
        return input_spec.mean, input_spec.std
    if isinstance(model, CustomArchitecture) and (model.weights or settings.data.is_audit):
        raise UserError(
            "give model.mean= and model.std=, as the model was trained with them: "
            "[0,0,0] and [1,1,1] if it takes colour pixels in [0, 1] as they are"
        )
    if settings.data.is_audit:
        raise UserError(
            f"model={model.kind} has no weights to test: give run=, or model=timm, transformers, vit or custom"
        )
    return splits.channel_statistics()


def was_pretrained_on_holdout(settings: RunSettings, splits: Splits) -> bool:
    """Return whether the model has published weights, and the held-out images come from ImageNet's training set."""
    is_published = getattr(settings.model, "pretrained", False) and not settings.data.is_audit
    return is_published and (settings.data.name == "imagenet" or has_wordnet_ids(splits.parts))
