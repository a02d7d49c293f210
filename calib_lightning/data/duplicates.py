"""`data.duplicates=group`: copies and near copies of an image never end up in two splits."""

import io
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import torch
from torch.nn.functional import adaptive_avg_pool2d

from calib_lightning.base import UserError, cache_folder, digest, progress, read_from_cache, write_to_cache
from calib_lightning.data.decoding import DamagedImage, Values, as_shown, is_deep, opened
from calib_lightning.data.preprocessing import Preprocessing
from calib_lightning.data.sources import SPLITS, ArraySource, Part, Source
from calib_lightning.data.twins import SIDE, linked, twin_clusters

Decisions = dict[str, list[list[int]]]
"""What a run has decided about its training images, by what and whose: clusters of rows, and rows that are left out."""

_CACHED_FROM = 200  # Images.
_AT_ONCE = 64


@dataclass
class Duplicates:
    """The search for twins in one run's images.

    A run keeps its `decisions`, so that neither other test images nor another machine's rounding changes its splits.
    """

    decisions: Decisions = field(default_factory=dict)
    _thumbnails: dict[str, np.ndarray] = field(default_factory=dict)

    def group(self, source: Source) -> None:
        """Joins the `source`'s groups wherever they hold twins. If it has neither, it stays without groups."""
        if (name := f"clusters of {_identity(source)}") not in self.decisions:
            self.decisions[name] = list(_several(self.clusters([source])[0]))
        if not (clusters := self.decisions[name]):
            return
        rows = range(len(source.labels))
        names = np.array([*map(source.name, rows)], object) if source.groups is None else source.groups
        distinct, codes = np.unique(names, return_inverse=True)
        joined = linked(len(distinct), codes[np.array([(each[0], row) for each in clusters for row in each]).T])
        source.groups = distinct[np.unique(joined, return_index=True)[1]][joined][codes]

    def separated(self, splits: Sequence[Part]) -> list[Part]:
        """Returns the training, validation, holdout and test images, with no twin or group in two of them.

        The later split keeps its image, so the test set stays whole. But if a run has made that decision for other
        test images, it stands, and the new test set gives way.
        """
        *fitted, (test_source, test_rows) = splits
        if all(source is test_source or not len(rows) for source, rows in fitted):
            return list(splits)
        name = f"left out of {digest([digest(_identity(source), rows) for source, rows in fitted])}"
        if name not in self.decisions:
            shared = self._shared(splits)
            self.decisions[name] = [rows[shared[place]].tolist() for place, (_, rows) in enumerate(fitted)]
        kept = [
            (source, rows[~np.isin(rows, out)])
            for (source, rows), out in zip(fitted, self.decisions[name], strict=True)
        ]
        kept.append((test_source, self.unseen((test_source, test_rows), kept, splits)))
        for split, (_, before), (_, after) in zip(SPLITS, splits, kept, strict=True):
            if len(before) and not len(after) and split != "holdout":  # A run can do without that one.
                raise UserError(f"every {split} image has a copy in another split. data.duplicates=keep leaves them in")
        return kept

    def unseen(self, new: Part, known: Sequence[Part], context: Sequence[Part] = ()) -> np.ndarray:
        """Returns those of the `new` rows that have no twin among the `known` images."""
        new_clusters, *others = self._clusters_of([new, *known], context)
        return new[1][~np.isin(new_clusters, np.concatenate(others))]

    def clusters(self, sources: Sequence[Source]) -> list[np.ndarray]:
        """Returns a number for each image of each source. Twins share theirs, within a source or across them."""
        sizes = [len(each.labels) for each in sources]
        path = cache_folder() / "twins" / f"{digest([*map(_identity, sources)])}.npy"
        if stored := read_from_cache(path):
            found = np.load(io.BytesIO(stored))
        else:
            found = twin_clusters(np.concatenate([self._thumbnails_of(each) for each in sources]))
            if sum(sizes) >= _CACHED_FROM:
                for source in sources:
                    source.require_unchanged(np.arange(len(source.labels)))
                np.save(file := io.BytesIO(), found)
                write_to_cache(path, file.getvalue())
        return np.split(found, np.cumsum(sizes)[:-1])

    def _clusters_of(self, parts: Sequence[Part], context: Sequence[Part] = ()) -> list[np.ndarray]:
        """Returns those of each part's rows. The sources are searched in the order of the `context`, then their own."""
        sources = {id(source): source for source, _ in (*context, *parts)}
        found = dict(zip(sources, self.clusters([*sources.values()]), strict=True))
        return [found[id(source)][rows] for source, rows in parts]

    def _shared(self, splits: Sequence[Part]) -> list[np.ndarray]:
        """Tells, for each split but the last, which of its rows have a twin or a group in a later one."""
        clusters, shared = self._clusters_of(splits), []
        for place, (source, rows) in enumerate(splits[:-1]):
            shared.append(np.isin(clusters[place], np.concatenate(clusters[place + 1 :])))
            for other, its_rows in splits[place + 1 :]:
                if source.groups is not None and other.groups is not None:
                    shared[-1] |= pd.Index(source.groups[rows]).isin(other.groups[its_rows])
        return shared

    def _thumbnails_of(self, source: Source) -> np.ndarray:
        if (name := _identity(source)) not in self._thumbnails:
            self._thumbnails[name] = thumbnails_of(source)
        return self._thumbnails[name]


def _identity(source: Source) -> str:
    rows = np.arange(len(source.labels))
    return digest(source.fingerprint(rows), source.contents(rows))


def _several(clusters: np.ndarray) -> Iterator[list[int]]:
    """Yields the rows of each cluster that has more than one."""
    rows = np.flatnonzero(np.bincount(clusters)[clusters] > 1)
    return (each.tolist() for _, each in pd.Series(rows).groupby(clusters[rows]))


def thumbnails_of(source: Source) -> np.ndarray:
    """Returns grey uint8 [N, SIDE, SIDE]. An image that cannot be read is left blank here, and is named later."""
    found = np.zeros((len(source.labels), SIDE, SIDE), np.uint8)

    def fill(rows: np.ndarray) -> int:
        if isinstance(source, ArraySource):
            found[rows] = adaptive_avg_pool2d(torch.from_numpy(source.pixels[rows]).float().mean(1), SIDE).round()
            return len(rows)
        for row in rows.tolist():
            with suppress(DamagedImage), opened(source, row, page=0) as image:
                image.draft(None, (4 * SIDE, 4 * SIDE))
                pixel_range = Values.of(as_shown(image)).usual_range() if is_deep(image) else None
                found[row] = Preprocessing(1, SIDE, SIDE, squash=True, pixel_range=pixel_range).fit(image)[0]
        return len(rows)

    with ThreadPoolExecutor() as threads, progress(None, "Looking for copies", total=len(found), unit="image") as bar:
        for done in threads.map(fill, np.array_split(np.arange(len(found)), len(found) // _AT_ONCE + 1)):
            bar.update(done)
    return found
