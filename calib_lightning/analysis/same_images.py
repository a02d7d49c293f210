"""Telling which records are of the same images, and giving each image the same bootstrap weights in all of them.

Images are the same if they were made from the same stored ones. A run says so in sources.json. One from before that
file is matched by its digests, and then takes the sources of a run that it matches.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from calib_lightning.base import derive_seed, digest
from calib_lightning.metrics import poisson_counts
from calib_lightning.runs import CLEAN, Condition, Record, Records, SetSources, read_sources


@dataclass(frozen=True)
class _Run:
    """What is known of one run's images."""

    records: Records
    shared_names: dict[str, str]  # For some `inputs`, a name under which other runs have those images at those ids.
    clean_inputs: list[str]
    sources: dict[str, SetSources]


class SameImages:
    """The images of some runs, under names and keys that all of them share.

    Args:
        stores: The runs' records.
    """

    def __init__(self, stores: Iterable[Records]) -> None:
        self._first_names: dict[str, str] = {}  # By `inputs`.
        self._runs = {records.path: self._read(records) for records in stores}
        self._sources = {
            self._shared_name(run, inputs): sources
            for run in self._runs.values()
            for inputs, sources in run.sources.items()
        }

    def name(self, records: Records, record: Record) -> str:
        """Return a name that is the same for records of the same images under one condition."""
        if record.condition.attack != "none":  # Its `inputs` name the predictor that it was made on.
            return digest(np.sort(self.keys(records, record)))
        run = self._runs[records.path]
        sources = self._sources_of(run, record.inputs)
        return sources.images if sources else self._shared_name(run, record.inputs)

    def keys(self, records: Records, record: Record) -> np.ndarray:
        """Return a number for each of the record's images, [N]. Corrupted and attacked copies have their original's."""
        return self._keys(self._runs[records.path], record.condition, record.inputs, record.ids)

    def groups(self, stores: Iterable[Records], condition: Condition, keys: np.ndarray) -> np.ndarray | None:
        """Return these images' groups [N] from the first of the `stores` that has any, since all must agree."""
        for records in stores:
            attributes = records.attributes(condition)
            if attributes.groups:
                known = self._keys(self._runs[records.path], condition, attributes.inputs, np.array(attributes.ids))
                places = pd.Index(known).get_indexer(keys)
                if (places >= 0).all():
                    return np.array(attributes.groups)[places]
        return None

    def _read(self, records: Records) -> _Run:
        # Files may differ under the same names and sizes, which are all that `inputs` knows of them.
        identity = records.identity()
        shared_names = {inputs: digest(inputs, content) for inputs, content in identity.contents.items()}
        clean_records = (records.find(predictor, CLEAN) for predictor in records.variants())
        clean_ids = {record.inputs: record.ids for record in clean_records if record}
        if identity.test_content:
            shared_names |= {inputs: digest(identity.test_content, ids) for inputs, ids in clean_ids.items()}
        self._first_names = shared_names | self._first_names
        return _Run(records, shared_names, list(clean_ids), read_sources(records))

    def _shared_name(self, run: _Run, inputs: str) -> str:
        """Return the name of the images. A run of format 1 knows no contents, and follows the first that does."""
        return run.shared_names.get(inputs) or self._first_names.get(inputs, inputs)

    def _sources_of(self, run: _Run, inputs: str) -> SetSources | None:
        return run.sources.get(inputs) or self._sources.get(self._shared_name(run, inputs))

    def _keys(self, run: _Run, condition: Condition, inputs: str, ids: np.ndarray) -> np.ndarray:
        """Return the key of each of the `ids`. Where none is stored, the id stands in for it."""
        keys = ids.astype(np.int64)
        sets = [self._sources_of(run, inputs)]
        if condition.is_test_set or condition.is_outlier:
            keys ^= derive_seed(0, self._shared_name(run, inputs))
        elif condition == CLEAN or not (sets[0] and sets[0].keys):
            sets = [self._sources_of(run, clean_inputs) for clean_inputs in run.clean_inputs]
        for sources in filter(None, sets):
            places = pd.Index(sources.ids).get_indexer(ids)
            keys[places >= 0] = np.array(sources.keys, np.int64)[places[places >= 0]]
        return keys


class ImageWeights:
    """Bootstrap counts that depend on an image's key alone, so that any order and any subset of images share them."""

    def __init__(self, resamples: int) -> None:
        self._resamples = resamples
        self._counts: dict[int, np.ndarray] = {}

    def of(self, keys: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
        """Return whole weights [N, 1 + B]: a column of ones, then the resamples. A group has its lowest key's."""
        units = (keys if groups is None else pd.Series(keys).groupby(groups).transform("min")).tolist()
        self._counts |= {unit: poisson_counts(unit, self._resamples) for unit in set(units) - self._counts.keys()}
        weights = np.ones((len(keys), 1 + self._resamples), np.float32)
        weights[:, 1:] = np.stack([self._counts[unit] for unit in units])
        weights[:, ~weights.any(axis=0)] = 1  # A resample of very few images may have drawn none.
        return weights
