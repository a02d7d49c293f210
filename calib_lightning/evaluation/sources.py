"""Noting which stored images each set is made from, so that a comparison can pair the runs that saw the same ones."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from calib_lightning.base import digest, distributed
from calib_lightning.data import original_digests
from calib_lightning.evaluation.conditions import EvaluationSet
from calib_lightning.runs import Records, SetSources, read_sources, write_sources


def store_sources(eval_sets: Sequence[EvaluationSet], records: Records) -> None:
    """Add the sources of the sets that `records` does not know yet.

    A user's function of pixels gets none, since nothing says that it does the same to another frame.
    """
    if not distributed.is_first():
        return
    sources = read_sources(records)
    new_sets = {
        eval_set.inputs: eval_set
        for eval_set in eval_sets
        if eval_set.inputs not in sources
        and not eval_set.condition.is_split
        and (eval_set.change is None or eval_set.recipe)
    }
    if new_sets:
        write_sources(records, sources | {inputs: _sources_of(eval_set) for inputs, eval_set in new_sets.items()})


def _sources_of(eval_set: EvaluationSet) -> SetSources:
    images = eval_set.load()
    digests = original_digests(images.source, images.rows)
    labels = np.zeros(len(images), np.int64) if eval_set.condition.is_outlier else images.labels.astype(np.int64)
    order = np.lexsort((labels, digests))
    name = digest(digests[order], labels[order], images.preprocessing.page or 0, eval_set.recipe)
    if eval_set.change or eval_set.condition.source == "published":
        return SetSources(name)
    copy_numbers = pd.Series(digests).groupby(digests).cumcount().to_numpy()
    return SetSources(name, images.rows.tolist(), (digests ^ copy_numbers).tolist())
