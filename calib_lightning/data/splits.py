"""Dividing a data set into training, validation, holdout and test images."""

from dataclasses import dataclass

import numpy as np
import torch

from calib_lightning._console import log
from calib_lightning._errors import UserError
from calib_lightning._framing import Framing
from calib_lightning._hashing import derive_seed, digest
from calib_lightning.data.catalogue import DataSettings, read_stored
from calib_lightning.data.frames import Frame
from calib_lightning.data.images import Images, to_unit
from calib_lightning.data.sampling import order_for_testing, set_aside, stratified_order
from calib_lightning.data.sources import Source, Stored, testing_part
from calib_lightning.data.survey import Survey, report_damage, survey

_SIZE_FOR_ANY_MODEL = 64  # Pixels a side, for photographs given to a model that has no size of its own.
_Part = tuple[Source, np.ndarray]  # A split's rows. Lists of them are in the order of the fields of Splits.


@dataclass(frozen=True)
class Splits:
    train: Images
    validation: Images  # For all that is fitted or chosen after training.
    holdout: Images  # Nothing is fitted on it, so that it can back a guarantee.
    test: Images
    classes: list[str]

    @property
    def training_fingerprint(self) -> str:
        """Of the images that make a run the run it is. Where nothing is trained, those are the stored test set."""
        if len(self.train):
            return digest(self.train.fingerprint, self.validation.fingerprint, self.classes)
        labels = self.test.source.labels
        return digest(self.test.source.fingerprint(np.arange(len(labels))), labels, self.classes)

    @property
    def division(self) -> str:
        """A digest of which stored image is in which split, whatever size a model reads them at."""
        parts = (self.train, self.validation, self.holdout)
        return digest(
            self.classes, *(digest(each.source.fingerprint(each.rows), each.rows, each.labels) for each in parts)
        )

    @property
    def description(self) -> str:
        sizes = (f"{len(part):,} {name}" for name, part in vars(self).items() if isinstance(part, Images) and len(part))
        shape = "×".join(map(str, self.test.frame.shape))
        return f"Images of {shape} in {len(self.classes):,} classes: {', '.join(sizes)}."

    def channel_statistics(self) -> tuple[list[float], list[float]]:
        """The mean and standard deviation of each channel, over a thousand training images."""
        batches = (to_unit(batch.cpu()).double() for batch in self.train.first(1000).batches(100))
        sums = sum(torch.stack([x.pow(power).sum((0, 2, 3)) for power in range(3)]) for x in batches)
        assert isinstance(sums, torch.Tensor)
        mean, mean_square = sums[1:] / sums[0]
        return mean.tolist(), (mean_square - mean**2).clamp(min=1e-4).sqrt().tolist()


def _take_last(rows: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    cut = max(len(rows) - count, 0)
    return rows[:cut], rows[cut:]


def make_splits(settings: DataSettings, device: torch.device, framing: Framing | None = None) -> Splits:
    return split(read_stored(settings), settings, device, framing or Framing())


def split(stored: Stored, settings: DataSettings, device: torch.device, framing: Framing) -> Splits:
    """Every chosen image is decoded once here, so that all the damaged ones are known before any work."""
    parts = _for_audit(stored, settings) if settings.is_audit else _for_training(stored, settings)
    surveys = [survey(*part) for part in parts]
    report_damage([sentence for each in surveys for sentence in each.damaged.values()], settings.skip_damaged)
    frame = _choose_frame(settings, surveys[-1] if settings.is_audit else surveys[0], framing)
    if settings.shift >= min(frame.height, frame.width) and not settings.is_audit:
        raise UserError(f"data.shift={settings.shift} moves a {frame.height}×{frame.width} image out of its frame")

    def images(source: Source, rows: np.ndarray, found: Survey) -> Images:
        if len(rows) and len(rows) == len(found.damaged):
            raise UserError("skipping the damaged images leaves a split with none")
        return Images(source, found.readable(rows), frame, device, settings.resident_gb * 1e9, settings.workers)

    train, validation, holdout, test = (images(*part, found) for part, found in zip(parts, surveys, strict=True))
    return Splits(train, validation, holdout, test, test.source.classes)


def _for_training(stored: Stored, settings: DataSettings) -> list[_Part]:
    source = stored["train"]
    rows = stratified_order(source.labels, derive_seed(settings.split_seed, "train"))
    test_source = testing_part(stored)
    if test_source is source:
        rows, test = _take_last(rows, max(1, round(settings.test * len(rows))))
    else:
        test = order_for_testing(test_source, settings.split_seed)
    if len(stored) == 3:
        log.warning("the data's own validation part is not used: ours comes out of its training part")

    rows = rows[: settings.limit_train]
    rest, validation = _take_last(rows, max(1, round(settings.validation * len(rows))))
    train, holdout = _take_last(rest, round(settings.holdout * len(rows)))
    present = np.unique(source.labels[train])
    if len(present) < len(np.unique(source.labels)):
        raise UserError(
            f"the {len(train)} images left for training miss some of the {len(source.classes)} classes: "
            "raise data.limit_train, or lower data.validation and data.holdout"
        )
    if unseen := [source.classes[label] for label in np.setdiff1d(test_source.labels, present)]:
        log.warning("%d classes have test images but no training image, such as '%s'", len(unseen), unseen[0])
    return [(source, train), (source, validation), (source, holdout), (test_source, test[: settings.limit_test])]


def _for_audit(stored: Stored, settings: DataSettings) -> list[_Part]:
    source = testing_part(stored)
    test, validation, holdout = set_aside(
        order_for_testing(source, settings.split_seed), settings.calibration or 0, "data"
    )
    return [(source, rows) for rows in (test[:0], validation, holdout, test[: settings.limit_test])]


def _choose_frame(settings: DataSettings, found: Survey, framing: Framing) -> Frame:
    """Images of one modest size keep it. Others take the model's."""
    channels, size = (3, None) if settings.name == "imagenet" else (found.channels, found.size)
    if settings.is_audit and not (settings.image_size or framing.size):  # A guess would only seem to test the model.
        if size is None:
            raise UserError("the images differ in size: give model.image_size=, as the model was trained with it")
        return Frame(channels, *size)
    side = settings.image_size or framing.size or _SIZE_FOR_ANY_MODEL
    if size is not None and settings.image_size is None and max(size) <= max(side, _SIZE_FOR_ANY_MODEL):
        return Frame(channels, *size)
    return Frame(channels, side, side, framing.crop, framing.interpolation, framing.squash)
