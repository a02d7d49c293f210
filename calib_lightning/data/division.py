"""Which stored images go into which split. A group of images is never divided."""

import numpy as np

from calib_lightning.base.errors import UserError
from calib_lightning.base.hashing import derive_seed
from calib_lightning.data.catalogue import DataSettings
from calib_lightning.data.sampling import Pool, order_for_testing, stratified_order
from calib_lightning.data.sources import DatasetParts, Part, testing_part
from calib_lightning.runtime.console import log

_LEAST_HOLDOUT, _MOST_HOLDOUT = 0.05, 1 / 3  # Shares of the training set, under `auto`.
_UNDIVIDED = (
    " There are {:,} groups, and no group is divided. They come from data.group_column, and from copies of an image "
    "unless data.duplicates=keep."
)


def divide(dataset: DatasetParts, settings: DataSettings) -> list[Part]:
    """The training, validation, holdout and test images."""
    return _for_audit(dataset, settings) if settings.is_audit else _for_training(dataset, settings)


def _for_training(dataset: DatasetParts, settings: DataSettings) -> list[Part]:
    source, test_source, seed = dataset["train"], testing_part(dataset), settings.split_seed
    pool = Pool.of(source, stratified_order(source.labels, derive_seed(seed, "train")), seed)
    units = len(pool)
    if test_source is source:
        pool, test = pool.take_last(max(1, round(settings.test * len(pool))))
    else:
        test = order_for_testing(test_source, seed)
    given = {name: each for name, each in dataset.items() if each is not source and each is not test_source}
    if settings.name == "csv" and test_source is dataset.get("validation"):
        log.warning("the table has no test rows, so its validation rows are tested on: ours come out of its train rows")
    if settings.name != "csv" and "validation" in given:
        del given["validation"]
        log.warning("the data's own validation part is not used: ours comes out of its training part")

    pool, kept = pool.first(settings.limit_train), []
    sizes = {"validation": max(1, round(settings.validation * len(pool))), "holdout": _holdout(settings, len(pool))}
    for name, size in sizes.items():
        pool, rows = pool.take_last(0 if name in given else size)
        kept.append((given[name], order_for_testing(given[name], seed)) if name in given else (source, rows))
    if len(absent := np.setdiff1d(source.labels, source.labels[pool.rows])):
        few = "" if source.groups is None else _UNDIVIDED.format(units)
        raise UserError(
            f"the {len(pool.rows)} images left for training miss some of the {len(source.classes)} classes, such as "
            f"{source.classes[absent[0]]!r}: raise data.limit_train, or lower data.validation and data.holdout.{few}"
        )
    return [(source, pool.rows), *kept, (test_source, test)]


def _holdout(settings: DataSettings, units: int) -> int:
    """Where even the largest share could guarantee nothing, `auto` leaves the images to training."""
    if settings.holdout != "auto":
        return round(settings.holdout * units)
    assert settings.holdout_range is not None
    (fewest, enough), least, most = settings.holdout_range, round(_LEAST_HOLDOUT * units), int(_MOST_HOLDOUT * units)
    return least if most < fewest else max(least, min(enough, most))


def _for_audit(dataset: DatasetParts, settings: DataSettings) -> list[Part]:
    source = testing_part(dataset)
    pool = Pool.of(source, order_for_testing(source, settings.split_seed), settings.split_seed)
    test, validation, holdout = pool.set_aside(settings.calibration or 0, "data")
    return [(source, rows) for rows in (test[:0], validation, holdout, test)]
