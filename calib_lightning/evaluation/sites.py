"""`test_sets.*`: further labelled test sets, such as those of another site or camera."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Annotated

from pydantic import AfterValidator

from calib_lightning.base.errors import UserError
from calib_lightning.base.settings import Name, UserPath
from calib_lightning.data.catalogue import DataSettings
from calib_lightning.data.labelled import Labelled, read_labelled
from calib_lightning.data.sources import FileSource
from calib_lightning.data.splits import Splits, lacking, like, repeats
from calib_lightning.evaluation.conditions import EvaluationSet, attributes_of
from calib_lightning.inputs.corruption_names import ALL
from calib_lightning.runtime.console import log
from calib_lightning.store.attributes import Attributes
from calib_lightning.store.conditions import Condition

_TAKEN = {"clean", "none", "validation", "holdout", *ALL}


def _free_names(sets: dict[str, object]) -> dict[str, object]:
    for name in sets:
        if name.casefold() in _TAKEN or name.casefold().startswith("ood_"):
            raise ValueError(f"{name} already means something else in the column shift: choose another name")
    return sets


TestSets = Annotated[dict[Name, UserPath | None], AfterValidator(_free_names)]


def further_test_sets(sets: TestSets, data: DataSettings, splits: Splits) -> Iterator[EvaluationSet]:
    """Each set's test part, or all of it if it has none."""
    for name, path in sets.items():
        if path is None:
            continue
        if not path.exists():
            raise UserError(f"test_sets.{name}={path} does not exist: give its place, or +test_sets.{name}=null")
        columns, parts = replace(data.columns, are_inherited=True), ("test", "validation", "train")
        table = replace(data.table(path), columns=columns, classes=splits.classes)
        found = read_labelled(table, splits.classes, parts, data.split_seed, f"test_sets.{name}")
        has_groups = found.source.groups is not None
        found = _without_twins(found, splits, f"test_sets.{name}")
        images, lost = like(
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
        settings = table.settings() if path.is_file() and isinstance(found.source, FileSource) else []
        attributes = replace(attributes_of(images) or Attributes(), warnings=warnings, settings=settings)
        yield replace(eval_set, attributes=attributes)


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
