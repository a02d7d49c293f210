"""Out-of-fold answers: a cross-validated predictor's own images go to the fold's model that never saw them."""

from collections.abc import Iterator, Sequence

import pandas as pd

from calib_lightning.data import Images
from calib_lightning.evaluation.plan import NamedPredictor
from calib_lightning.runs import Record


def split_by_fold(entries: Sequence[NamedPredictor], images: Images) -> Iterator[tuple[list[NamedPredictor], Images]]:
    """Yield each part of the images, which may be empty, with the predictors that are to answer it.

    There is one part, and the predictors are the `entries` themselves, unless those were cross-validated on the images.
    """
    folds = entries[0].folds
    if not folds or images.source is not folds[0].held_out.source:
        yield list(entries), images
        return
    for number, fold in enumerate(folds):
        part = images.among(fold.held_out)
        yield [entry.of_fold(number) for entry in entries], part


def join_folds(by_fold: Sequence[Sequence[Record]], images: Images) -> list[Record]:
    """Return one record of all the images for each predictor, in their order, from each fold's records."""
    if len(by_fold) == 1:
        return list(by_fold[0])
    joined = (Record.concatenate(parts) for parts in zip(*by_fold, strict=True))
    return [record.select(pd.Index(record.ids).get_indexer(images.rows)) for record in joined]
