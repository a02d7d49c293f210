"""`test_sets.*` and `ood=`: further labelled test sets, and images that a predictor should be unsure about."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator

from calib_lightning.base import Name, UserError, UserPath, log
from calib_lightning.corruptions import ALL
from calib_lightning.data import (
    Data,
    DataSettings,
    FileSource,
    Labelled,
    Location,
    Splits,
    find_images,
    labelled_source,
    lacking,
    load_like,
    matched_to,
    order_for_testing,
    read_labelled,
    repeats,
    testing_part,
)
from calib_lightning.evaluation.conditions import EvaluationSet, attributes_of
from calib_lightning.runs import Attributes, Condition

_TAKEN = {"clean", "none", "validation", "holdout", *ALL}


def _free_names(sets: dict[str, object]) -> dict[str, object]:
    for name in sets:
        if name.casefold() in _TAKEN or name.casefold().startswith("ood_"):
            raise ValueError(f"{name} already means something else in the column shift: choose another name")
    return sets


TestSets = Annotated[dict[Name, UserPath | None], AfterValidator(_free_names)]
GivenTestSets = Annotated[dict[Name, Any], AfterValidator(_free_names)]  # Each is a Dataset or a DataLoader.


def further_test_sets(
    sets: Mapping[str, Path | Data | None], data: DataSettings, splits: Splits
) -> Iterator[EvaluationSet]:
    """Yield each set's test part, or all of it if it has none."""
    for name, given in sets.items():
        if given is None:
            continue
        found, typed_settings = _read_test_set(name, given, data, splits.classes)
        has_groups = found.source.groups is not None
        found = _without_twins(found, splits, f"test_sets.{name}")
        images, lost = load_like(
            splits.test, found.source, found.rows[: data.limit_test], data.pixel_range, data.skip_damaged
        )
        warnings = [*found.warnings, *lost, *repeats(images, [splits.train, splits.validation, splits.holdout])]
        warnings += lacking("test", images, splits.test.labels)
        if data.group_column and not has_groups:
            warnings.append(f"it has no column {data.group_column!r}, so its images count as independent")
        for warning in warnings:
            log.warning("%s: %s", name, warning)
        # A fresh copy is loaded for the evaluation, so that its decoded pixels go when that ends.
        eval_set = EvaluationSet.of_files(Condition(name, source="test_set"), images, partial(replace, images))
        attributes = replace(attributes_of(images) or Attributes(), warnings=warnings, settings=typed_settings)
        yield replace(eval_set, attributes=attributes)


def _read_test_set(name: str, given: Path | Data, data: DataSettings, classes: list[str]) -> tuple[Labelled, list[str]]:
    """Return the set, and the settings that another command would need to read it."""
    setting = f"test_sets.{name}"
    if not isinstance(given, Path):
        return matched_to(labelled_source(given, classes=classes), classes, data.split_seed, setting), []
    if not given.exists():
        raise UserError(f"{setting}={given} does not exist: give its place, or +{setting}=null")
    table = replace(data.table(given), columns=replace(data.columns, are_inherited=True), classes=classes)
    found = read_labelled(table, classes, ("test", "validation", "train"), data.split_seed, setting)
    return found, table.settings() if given.is_file() and isinstance(found.source, FileSource) else []


def _without_twins(found: Labelled, splits: Splits, setting: str) -> Labelled:
    """Groups the set's own copies, and leaves out those of images that the model was fitted on."""
    if splits.duplicates is None:
        return found
    splits.duplicates.group(found.source)
    rows = splits.duplicates.unseen((found.source, found.rows), splits.fitted_on) if splits.fitted_on else found.rows
    if not len(rows):
        raise UserError(f"every image of {setting} is a copy of one for training or calibration")
    left_out = (
        f"{len(found.rows) - len(rows):,} of its {len(found.rows):,} images are left out, as copies or near copies of "
        "images for training or calibration"
    )
    return replace(found, rows=rows, warnings=found.warnings + [left_out] * (len(rows) < len(found.rows)))


def outlier_condition(name: str) -> Condition:
    if not re.fullmatch(r"\w+", str(name), re.ASCII):
        raise UserError(f"ood.{name}: name a set with letters, digits and underscores")
    return Condition(f"ood_{name}", source="ood")


def outlier_sets(sets: dict[str, Location], data: DataSettings, splits: Splits) -> Iterator[EvaluationSet]:
    """Each set's test part, or all of it if it has none, brought to the shape of the run's images."""
    for name, location in sets.items():
        condition = outlier_condition(name)
        if (location.name, location.root) == (data.name, data.root):
            raise UserError(f"ood.{name} is the data that the model was trained on")
        source = testing_part(find_images(location, f"ood.{name}"))
        rows = order_for_testing(source, data.split_seed)[: data.limit_test]
        images, _ = load_like(splits.test, source, rows, data.pixel_range, data.skip_damaged)
        # A fresh copy is loaded for the evaluation, so that its decoded pixels go when that ends.
        yield EvaluationSet.of_files(condition, images, partial(replace, images))
