"""`test_sets.*` and `ood=`: further labelled test sets, and images that a predictor should be unsure about."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator

from calib_lightning.base import Name, UserError, UserPath, log
from calib_lightning.corruptions import ALL_CORRUPTIONS
from calib_lightning.data import (
    DataLocation,
    DataSettings,
    FileSource,
    LabelledImages,
    Splits,
    TorchData,
    find_images,
    leakage_warnings,
    load_like,
    match_to_classes,
    missing_class_warnings,
    order_for_testing,
    read_labelled,
    read_labelled_source,
    testing_part,
)
from calib_lightning.evaluation.conditions import EvaluationSet, image_attributes
from calib_lightning.runs import Condition, ImageAttributes

_RESERVED_NAMES = {
    "clean",
    "none",
    "validation",
    "holdout",
    *ALL_CORRUPTIONS,
}  # They already mean something in the column `shift`.


def _check_set_names(sets: dict[str, object]) -> dict[str, object]:
    """Return the test sets, or refuse a name that a split, a corruption or an outlier set could have."""
    for name in sets:
        if name.casefold() in _RESERVED_NAMES or name.casefold().startswith("ood_"):
            raise ValueError(f"{name} already means something else in the column shift: choose another name")
    return sets


TestSets = Annotated[dict[Name, UserPath | None], AfterValidator(_check_set_names)]
InMemoryTestSets = Annotated[dict[Name, Any], AfterValidator(_check_set_names)]  # Each is a Dataset or a DataLoader.


def further_test_sets(
    sets: Mapping[str, Path | TorchData | None], data: DataSettings, splits: Splits
) -> Iterator[EvaluationSet]:
    """Yield each set's test part, or all of it if it has none, and log any warnings about its images."""
    for name, path_or_data in sets.items():
        if path_or_data is None:
            continue
        labelled, typed_settings = _read_test_set(name, path_or_data, data, splits.classes)
        has_groups = labelled.source.groups is not None
        labelled = _drop_seen_copies(labelled, splits, f"test_sets.{name}")
        images, loading_warnings = load_like(
            splits.test, labelled.source, labelled.rows[: data.limit_test], data.pixel_range, data.skip_damaged
        )
        warnings = [
            *labelled.warnings,
            *loading_warnings,
            *leakage_warnings(images, [splits.train, splits.validation, splits.holdout]),
        ]
        warnings += missing_class_warnings("test", images, splits.test.labels)
        if data.group_column and not has_groups:
            warnings.append(f"it has no column {data.group_column!r}, so its images count as independent")
        for warning in warnings:
            log.warning("%s: %s", name, warning)
        # A fresh copy is loaded for the evaluation, so that its decoded pixels go when that ends.
        eval_set = EvaluationSet.of_files(Condition(name, source="test_set"), images, partial(replace, images))
        attributes = replace(image_attributes(images) or ImageAttributes(), warnings=warnings, settings=typed_settings)
        yield replace(eval_set, attributes=attributes)


def _read_test_set(
    name: str, path_or_data: Path | TorchData, data: DataSettings, classes: list[str]
) -> tuple[LabelledImages, list[str]]:
    """Return the set, and the settings that another command would need to read it."""
    setting = f"test_sets.{name}"
    if not isinstance(path_or_data, Path):
        return match_to_classes(
            read_labelled_source(path_or_data, classes=classes), classes, data.split_seed, setting
        ), []
    path = path_or_data
    if not path.exists():
        raise UserError(f"{setting}={path} does not exist: give its place, or +{setting}=null")
    table = replace(data.table(path), columns=replace(data.columns, are_inherited=True), classes=classes)
    labelled = read_labelled(table, classes, ("test", "validation", "train"), data.split_seed, setting)
    lists_image_files = path.is_file() and isinstance(labelled.source, FileSource)
    return labelled, table.settings() if lists_image_files else []


def _drop_seen_copies(labelled: LabelledImages, splits: Splits, setting: str) -> LabelledImages:
    """Group the set's own copies, and leave out the copies of images that the model was fitted on."""
    if splits.duplicates is None:
        return labelled
    splits.duplicates.group(labelled.source)
    rows = labelled.rows
    if splits.fitted_on:
        rows = splits.duplicates.unseen((labelled.source, labelled.rows), splits.fitted_on)
    if not len(rows):
        raise UserError(f"every image of {setting} is a copy of one for training or calibration")
    warnings = list(labelled.warnings)
    if len(rows) < len(labelled.rows):
        warnings.append(
            f"{len(labelled.rows) - len(rows):,} of its {len(labelled.rows):,} images are left out, as copies or near "
            "copies of images for training or calibration"
        )
    return replace(labelled, rows=rows, warnings=warnings)


def outlier_condition(name: str) -> Condition:
    """Return the condition of the outlier set with this name, or refuse a name with other than word characters."""
    if not re.fullmatch(r"\w+", str(name), re.ASCII):
        raise UserError(f"ood.{name}: name a set with letters, digits and underscores")
    return Condition(f"ood_{name}", source="ood")


def outlier_sets(sets: dict[str, DataLocation], data: DataSettings, splits: Splits) -> Iterator[EvaluationSet]:
    """Yield each outlier set's test part, or all of it if it has none, brought to the shape of the run's images."""
    for name, location in sets.items():
        condition = outlier_condition(name)
        if (location.name, location.root, location.loader) == (data.name, data.root, data.loader):
            raise UserError(f"ood.{name} is the data that the model was trained on")
        source = testing_part(find_images(location, f"ood.{name}"))
        rows = order_for_testing(source, data.split_seed)[: data.limit_test]
        images, _ = load_like(splits.test, source, rows, data.pixel_range, data.skip_damaged)
        # A fresh copy is loaded for the evaluation, so that its decoded pixels go when that ends.
        yield EvaluationSet.of_files(condition, images, partial(replace, images))
