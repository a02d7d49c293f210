"""A job's networks: making them, looking at what they do, and freezing what is not to be trained."""

from collections.abc import Sequence

import torch

from calib_lightning.base.errors import UserError, one_line
from calib_lightning.base.hashing import derive_seed
from calib_lightning.data.splits import Splits
from calib_lightning.models.behaviour import fixed_images
from calib_lightning.models.catalogue import Custom
from calib_lightning.models.frozen import FrozenBackbone, LinearProbe
from calib_lightning.models.inspection import RANDOM, check_training_mode, inspect_model, is_random
from calib_lightning.models.lora import add_lora
from calib_lightning.models.network import Network
from calib_lightning.models.outputs import refuse_probabilities
from calib_lightning.tasks.settings import RunSettings

_ON_PIXELS = ("augmix", "prime", "mixup_alpha", "pgd_budget", "transform")  # Of `training.*`.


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
