"""`corruption=`: test images that are corrupted here, or read from the published files."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Annotated, Literal

import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor

from calib_lightning.base import OneOrMore, Selection, Settings, UserError, UserPath, digest, log, progress
from calib_lightning.corruptions import (
    ALL_CORRUPTIONS,
    COMMON_CORRUPTIONS,
    EXTRA_CORRUPTIONS,
    SEVERITIES,
    CorruptionConstants,
    corrupt,
    corruption_constants_for,
    frost_photograph_files,
    read_frost_photograph,
    require_corruptible_size,
)
from calib_lightning.data import (
    DataSettings,
    Images,
    SplitPool,
    Splits,
    has_same_image_order,
    order_for_testing,
    read_published_corruption,
    to_bytes,
)
from calib_lightning.evaluation.conditions import EvaluationSet
from calib_lightning.runs import VALIDATION, Condition

GENERATOR_VERSION = 1  # Raise it when a corruption's bytes change, so that old records are not reused.
# The corruptions that each name in the settings stands for.
_CORRUPTIONS_BY_NAME = {"common": COMMON_CORRUPTIONS, "all": ALL_CORRUPTIONS} | {
    name: (name,) for name in ALL_CORRUPTIONS
}
# The pairs of a corruption and a severity that validation images are shared among for tuning. Severity 0 is clean.
_TUNING_MIX = list(product(EXTRA_CORRUPTIONS, (0, *SEVERITIES)))

TuneOn = Literal["clean", "corrupted"]
_Severities = OneOrMore[Annotated[int, Field(ge=1, le=5)]]


class _Choice(Settings):
    """One value of `corruption=`: corruptions or sets of them by name, and their severities."""

    names: OneOrMore[str]
    severities: _Severities = Field(default_factory=lambda: list(SEVERITIES))


class CorruptionSettings(Selection):
    """The settings under `corruption.*`. Each key that is not a field holds one choice of corruptions."""

    __pydantic_extra__: dict[str, _Choice]

    severities: _Severities | None
    limit: PositiveInt | Literal["auto"] | None
    root: UserPath | None
    seed: NonNegativeInt
    constants: CorruptionConstants | Literal["auto"]
    frost_photographs: UserPath | None

    @property
    def images(self) -> int | None:
        """The most images to corrupt, or None for all. A plan has replaced `auto` before this is read."""
        return None if self.limit == "auto" else self.limit

    def chosen(self) -> list[tuple[str, int]]:
        """Return each chosen pair of a corruption and a severity once, in the benchmark's order."""
        pairs: set[tuple[str, int]] = set()
        for choice in self.__pydantic_extra__.values():
            for name in choice.names:
                if name not in _CORRUPTIONS_BY_NAME:
                    raise UserError(f"there is no corruption '{name}'; the names are {', '.join(_CORRUPTIONS_BY_NAME)}")
                pairs.update(product(_CORRUPTIONS_BY_NAME[name], self.severities or choice.severities))
        return sorted(pairs, key=lambda pair: (ALL_CORRUPTIONS.index(pair[0]), pair[1]))


def corrupted_sets(settings: CorruptionSettings, data: DataSettings, splits: Splits) -> list[EvaluationSet]:
    """Return a set for each chosen corruption and severity. Any published file is checked now, before any work."""
    if not settings.chosen():
        return []
    if settings.root is None:
        return list(generated_sets(settings, splits.test.first(settings.images)))
    return _published_sets(settings, data, splits)


def generated_sets(settings: CorruptionSettings, test: Images) -> Iterator[EvaluationSet]:
    """Yield a set for each chosen corruption and severity, which corrupts the `test` images as they are read."""
    shape = test.preprocessing.height, test.preprocessing.width
    require_corruptible_size(*shape)
    constants = corruption_constants_for(*shape) if settings.constants == "auto" else settings.constants
    folder = settings.frost_photographs
    photographs = (
        [digest(read_frost_photograph(path).numpy()) for path in frost_photograph_files(folder)] if folder else []
    )

    def change(name: str, severity: int, pixels: Tensor, ids: Tensor) -> Tensor:
        pixels = to_bytes(pixels)
        return corrupt(pixels, name, severity, settings.seed, constants=constants, frost_photographs=folder, ids=ids)

    for name, severity in settings.chosen():
        recipe = settings.seed, GENERATOR_VERSION, photographs if name == "frost" else []
        inputs = digest(test.fingerprint, *recipe)
        notes = {"frost": "photographs" if folder else "drawn"} if name == "frost" else {}
        condition = Condition(name, severity, source="generated", constants=constants)
        shift = partial(change, name, severity)
        yield EvaluationSet(condition, inputs, len(test), lambda: test, shift, notes, recipe=digest(*recipe))


def tuning_set(validation: Images, tune_on: TuneOn) -> EvaluationSet:
    """Return the validation images to tune on: as they are, or under a mix of the extra corruptions."""
    eval_set = EvaluationSet.plain(VALIDATION, validation)
    if tune_on == "clean":
        return eval_set
    require_corruptible_size(validation.preprocessing.height, validation.preprocessing.width)
    return replace(
        eval_set, inputs=digest(eval_set.inputs, _TUNING_MIX, GENERATOR_VERSION), change=apply_extra_corruptions
    )


def apply_extra_corruptions(pixels: Tensor, ids: Tensor) -> Tensor:
    """Give each image, by its id, one of the four extra corruptions and a severity from 0, which is none, to 5."""
    mixed = pixels.clone()
    kinds = ids % len(_TUNING_MIX)
    for kind, (name, severity) in enumerate(_TUNING_MIX):
        if severity and len(rows := torch.where(kinds == kind)[0]):
            mixed[rows] = corrupt(pixels[rows], name, severity, ids=ids[rows])
    return mixed


def _published_sets(settings: CorruptionSettings, data: DataSettings, splits: Splits) -> list[EvaluationSet]:
    """Return the sets from the files under `corruption.root`, after checking their sizes and their order."""

    def load(name: str, severity: int) -> Images:
        assert settings.root is not None
        source = read_published_corruption(settings.root, name, severity, splits.classes)
        # Without the copies of the images that an audit fits its calibrators on.
        groups = splits.test.source.groups if has_same_image_order(source, splits.test.source) else None
        pool = SplitPool.of_rows(order_for_testing(source, data.split_seed), source.labels, groups, data.split_seed)
        test_rows, _, _ = pool.set_aside(data.calibration or 0, "data")
        rows = test_rows[: data.limit_test][: settings.images]
        # They were cropped before they were corrupted, so they are never cropped again.
        return replace(
            splits.test, source=source, rows=rows, preprocessing=replace(splits.test.preprocessing, crop=1.0)
        )

    eval_sets = []
    sizes = {}
    in_order = True
    for name, severity in progress(settings.chosen(), "Checking published files", unit="set"):
        images = load(name, severity)
        sizes[f"{name}/{severity}"] = len(images.source.labels)
        in_order &= has_same_image_order(images.source, splits.test.source)
        condition = Condition(name, severity, source="published")
        eval_sets.append(EvaluationSet.of_files(condition, images, partial(load, name, severity)))
    smallest = min(sizes, key=lambda name: sizes[name])
    largest = max(sizes, key=lambda name: sizes[name])
    if sizes[smallest] < sizes[largest]:
        raise UserError(
            f"{smallest} in {settings.root} has {sizes[smallest]} images, but {largest} has {sizes[largest]}"
        )
    if data.calibration and not in_order:
        raise UserError(
            f"the images in {settings.root} are not in the order of the clean ones, so the copies of those that "
            "data.calibration keeps cannot be left out: give the test set in its published order, or drop that setting"
        )
    clean_size = len(splits.test.source.labels)
    if sizes[largest] != clean_size:
        log.warning(
            "the published files hold %d images and the clean test set %d: they are not the same",
            sizes[largest],
            clean_size,
        )
    elif not in_order:
        log.warning("the published images are not in the order of the clean ones, so a limit takes other ones of each")
    return eval_sets
