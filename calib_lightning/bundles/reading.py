"""New images for a bundle, from files or from objects, read as its own test images were."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal, cast

import numpy as np
import torch
from pydantic import NonNegativeInt, PositiveInt

from calib_lightning.base import Encoding, Name, Settings, UserError, UserPath, log
from calib_lightning.data import (
    FileSource,
    ImageColumns,
    Images,
    ImagesInMemory,
    ImageTable,
    PixelRange,
    Preprocessing,
    Source,
    images_under,
    preprocessing_warnings,
    read_unlabelled_source,
    report_damage,
    scan_images,
)
from calib_lightning.evaluation import InferenceSettings
from calib_lightning.runs import Manifest
from calib_lightning.tables import is_table_name

PathLike = str | os.PathLike[str]
NewImages = PathLike | Sequence[PathLike] | ImagesInMemory


class ReadingSettings(Settings):
    """The `data.*` settings for unlabelled images."""

    skip_damaged: bool = False
    pixel_range: PixelRange | Literal["auto", "whole"] | None = None
    page: NonNegativeInt | None = None
    eval_batch_size: PositiveInt | None = None
    workers: NonNegativeInt | None = None
    image_column: Name | None = None
    group_column: Literal[False] | Name | None = None
    sheet: Name | None = None
    encoding: Encoding | None = None
    image_folder: UserPath | None = None

    @property
    def inference(self) -> InferenceSettings:
        return InferenceSettings(self.eval_batch_size)

    def table(self, path: Path) -> ImageTable:
        """Return how to read `path` as a table of images."""
        columns = ImageColumns(self.image_column, split=False, group=self.group_column)
        return ImageTable(
            path,
            columns,
            self.sheet,
            self.image_folder,
            (),
            self.skip_damaged,
            has_labels=False,
            encoding=self.encoding,
        )

    def preprocessing(self, manifest: Manifest) -> Preprocessing:
        """Return the bundle's preprocessing, with any `pixel_range` or `page` that is set here."""
        preprocessing = Preprocessing(**manifest.frame)
        if self.page is not None:
            preprocessing = replace(preprocessing, page=self.page)
        if isinstance(self.pixel_range, tuple):
            preprocessing = replace(preprocessing, pixel_range=self.pixel_range)
        return preprocessing


class LabelledReadingSettings(ReadingSettings):
    """The `data.*` settings for labelled images."""

    label_column: Name | None = None
    split_column: Literal[False] | Name | None = None
    duplicates: Literal["group", "keep"] = "group"
    split_seed: NonNegativeInt = 0
    labels_as_written: bool = False

    def table(self, path: Path) -> ImageTable:
        """Return how to read `path` as a table of images and their labels."""
        table = super().table(path)
        columns = replace(table.columns, label=self.label_column, split=self.split_column)
        return replace(table, columns=columns, has_labels=True, as_written=self.labels_as_written)


def read_unlabelled(images: NewImages, manifest: Manifest, reading: ReadingSettings, device: torch.device) -> Images:
    """Find the images, and check that each can be decoded."""
    preprocessing = reading.preprocessing(manifest)
    if isinstance(images, str | os.PathLike):
        source = _source_at(Path(images).expanduser().absolute(), reading)
    elif isinstance(images, Sequence) and all(isinstance(image, str | os.PathLike) for image in images):
        paths = [os.fspath(cast(PathLike, image)) for image in images]
        source = FileSource(np.zeros(len(paths), np.int64), [], Path(), paths)
    else:
        source = read_unlabelled_source(cast(ImagesInMemory, images), preprocessing)
    rows = np.arange(len(source.labels))
    if not len(rows):
        raise UserError("there are no images")
    scanned = scan_images(source, rows, page=preprocessing.page, foresee=lambda _: preprocessing)
    is_any_readable = len(scanned.damaged) < len(rows)
    report_damage(list(scanned.damaged.values()), reading.skip_damaged and is_any_readable)
    for warning in preprocessing_warnings(preprocessing, scanned):
        log.warning("%s", warning)
    return Images(source, scanned.readable(rows), preprocessing, device, 0, reading.workers)


def _source_at(path: Path, reading: ReadingSettings) -> Source:
    """Return the images at `path`: one file, those that a table lists, or all those under a folder."""
    if not path.exists():
        raise UserError(f"input={path} does not exist")
    if path.is_file() and is_table_name(path.name):
        return reading.table(path).read()["train"]
    root, files = (path, images_under(path)) if path.is_dir() else (path.parent, [path.name])
    if not files:
        raise UserError(f"found no images in {path}")
    return FileSource(np.zeros(len(files), np.int64), [], root, files)
