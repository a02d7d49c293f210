"""Reading further labelled images, from class folders, a table or Parquet, for a model whose classes are settled."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from calib_lightning.base import UserError, did_you_mean, log, quote_names
from calib_lightning.data.folders import FolderLayout, read_folders
from calib_lightning.data.image_table import ImageTable
from calib_lightning.data.parquet import is_parquet_of_images, read_parquet
from calib_lightning.data.sampling import order_for_testing
from calib_lightning.data.sources import DatasetParts, Source
from calib_lightning.tables import match_names


@dataclass(frozen=True)
class LabelledImages:
    """Images whose labels have been renumbered as a model's outputs."""

    source: Source  # Its labels are the model's, and −1 for a class that the model lacks.
    rows: np.ndarray  # In a seeded, stratified order.
    warnings: list[str]


def read_labelled(
    table: ImageTable, classes: list[str], parts: Sequence[str], seed: int, setting: str
) -> LabelledImages:
    """Read the first of the `parts` that the data at `table.path` has, whatever its format.

    Its classes are matched to the model's `classes` by name. `setting` is what messages call the data.
    """
    dataset = _read_any_format(table, setting)
    part = next(name for name in parts if name in dataset)
    if len(dataset) > 1:
        log.warning("%s has %s images, and only the %s ones are used", table.path, " and ".join(dataset), part)
    return match_to_classes(dataset[part], classes, seed, setting)


def match_to_classes(source: Source, classes: list[str], seed: int, setting: str) -> LabelledImages:
    """Renumber the source's labels as a model's `classes`, by name. `setting` is what messages call the source."""
    labels = np.array(match_names(source.classes, classes))[source.labels]
    unknown = [source.classes[label] for label in np.unique(source.labels[labels < 0])]
    if (labels < 0).all():
        raise UserError(
            f"{setting} has the classes {quote_names(unknown, 4)}, and the model {quote_names(classes, 4)}: none match"
        )
    rows = order_for_testing(source, seed)
    warnings = []
    if unknown:
        warnings.append(
            f"the model has no class {quote_names(unknown)}, so {(labels < 0).sum():,} of the {len(labels):,} images "
            f"count as errors, and the NLL is infinite{did_you_mean(unknown[0], classes)}"
        )
    return LabelledImages(replace(source, labels=labels, classes=classes), rows, warnings)


def _read_any_format(table: ImageTable, setting: str) -> DatasetParts:
    """Read `table.path` as a table of files, as class folders or as Parquet, whichever it is."""
    path: Path = table.path
    if not path.exists():
        raise UserError(f"{setting}={path} does not exist")
    if path.is_file() and not is_parquet_of_images(path):
        return table.read()
    folders = read_folders(path, FolderLayout(is_plain=False)) if path.is_dir() else None
    dataset = folders or read_parquet(path, table.columns, "data")
    if not dataset:
        raise UserError(f"{setting}: found no labelled images in {path}: give class folders, a table or Parquet files")
    return dataset
