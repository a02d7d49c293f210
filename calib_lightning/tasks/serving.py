"""What the tasks that take a bundle have in common."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from pydantic import ConfigDict, NonNegativeInt, PositiveInt

from calib_lightning.base.errors import UserError
from calib_lightning.base.settings import Encoding, Name, Settings, UserPath
from calib_lightning.bundles.bundled import Bundled
from calib_lightning.bundles.load import load
from calib_lightning.data.columns import Columns
from calib_lightning.data.depth import PixelRange
from calib_lightning.data.framing import losses
from calib_lightning.data.image_table import ImageTable
from calib_lightning.data.images import Images
from calib_lightning.data.listing import images_under
from calib_lightning.data.preprocessing import Preprocessing
from calib_lightning.data.scan import report_damage, scan
from calib_lightning.data.sources import FileSource, Source
from calib_lightning.monitoring.reference import Reference
from calib_lightning.monitoring.scores import HOW_TO_GET
from calib_lightning.runtime.console import log
from calib_lightning.store.bundles import Manifest
from calib_lightning.tables.files import is_table_name
from calib_lightning.tasks.invocation import overridden


class Reading(Settings):
    model_config = ConfigDict(extra="ignore")

    skip_damaged: bool
    pixel_range: PixelRange | Literal["auto", "whole"] | None
    page: NonNegativeInt | None
    eval_batch_size: PositiveInt | None
    workers: NonNegativeInt | None
    image_column: Name | None
    group_column: Literal[False] | Name | None
    sheet: Name | None
    encoding: Encoding | None
    image_folder: UserPath | None

    def table(self, path: Path) -> ImageTable:
        """Returns how to read `path` as a table of unlabelled images."""
        # These images are the user's own, whichever data set the other `data.*` defaults come from.
        group = self.group_column if "data.group_column" in overridden() else None
        columns = Columns(self.image_column, split=False, group=group)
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
        """The bundle's own, with any `pixel_range` or `page` that is typed."""
        own = Preprocessing(**manifest.frame)
        if self.page is not None:
            own = replace(own, page=self.page)
        return replace(own, pixel_range=self.pixel_range) if isinstance(self.pixel_range, tuple) else own


class Hardware(Settings):
    model_config = ConfigDict(extra="ignore")

    accelerator: str

    def device(self) -> torch.device:
        found = torch.accelerator.current_accelerator(check_available=True)
        if self.accelerator == "cpu" or (self.accelerator == "auto" and found is None):
            return torch.device("cpu")
        if found is None or self.accelerator not in ("auto", "gpu", found.type):
            raise UserError(f"trainer.accelerator={self.accelerator} is not available here")
        return found


class BundleRequest(Settings):
    """The settings of every task that runs a bundle on `input=`."""

    bundle: UserPath
    input: UserPath
    trust_code: bool
    trainer: Hardware

    def load_bundle(self) -> Bundled:
        return load(self.bundle, device=self.trainer.device(), trust_code=self.trust_code)


def threshold_for(predictor: Bundled, typed: float | None, is_adapted: bool = False) -> float | None:
    """The one that is typed, or else the bundle's own. None never abstains."""
    guarantee, score = predictor.abstention, predictor.score
    if typed is not None and typed < 0 and score not in predictor.scores:
        raise UserError(f"threshold={typed:g} would defer every answer, since {score} is never negative")
    if typed is None and guarantee and guarantee.threshold is not None:
        promise = f"for a risk of {guarantee.risk:g} on images like the holdout split's"
        log.info("Abstaining by %s, %s.", score, "with no guarantee once adapted" if is_adapted else promise)
        return guarantee.threshold
    if typed is None:
        log.warning("the bundle has no guaranteed threshold, so it never abstains: threshold= sets one on %s", score)
    return typed


def read_unlabelled(path: Path, manifest: Manifest, data: Reading, device: torch.device) -> Images:
    """Reads an image, a table of them, or all those under a folder, and checks each."""
    source = _unlabelled_source(path, data)
    rows = np.arange(len(source.labels))
    preprocessing = data.preprocessing(manifest)
    found = scan(source, rows, page=preprocessing.page)
    report_damage(list(found.damaged.values()), data.skip_damaged and len(found.damaged) < len(rows))
    for warning in losses(preprocessing, found):
        log.warning("%s", warning)
    return Images(source, found.readable(rows), preprocessing, device, 0, data.workers)


def _unlabelled_source(path: Path, data: Reading) -> Source:
    if not path.exists():
        raise UserError(f"input={path} does not exist")
    if path.is_file() and is_table_name(path.name):
        return data.table(path).read()["train"]
    root, files = (path, images_under(path)) if path.is_dir() else (path.parent, [path.name])
    if not files:
        raise UserError(f"found no images in {path}")
    return FileSource(np.zeros(len(files), np.int64), [], root, files)


def unknown_threshold(reference: Reference | None, rate: float) -> float | None:
    """Of the novelty. If there can be none, a warning says why."""
    if reference is None:
        log.warning(
            "no image is marked unknown, since the bundle lacks the statistics of its own images: %s", HOW_TO_GET
        )
        return None
    if (threshold := reference.unknown_threshold(rate)) is None:
        count = len(reference.known)
        log.warning(
            "no image is marked unknown, since %s held-out images allow no unknown_rate under %.3g",
            f"{count:,}",
            math.ceil(1000 / (count + 1)) / 1000,
        )
    return threshold
