"""`data.duplicates=group`: copies and near copies of an image never end up in two splits."""

import io
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import torch
from torch.nn.functional import adaptive_avg_pool2d

from calib_lightning.base import UserError, cache_folder, digest, progress, read_from_cache, write_to_cache
from calib_lightning.data.decoding import (
    DamagedImage,
    PixelValues,
    decode_as_shown,
    has_over_eight_bits,
    open_checked_image,
)
from calib_lightning.data.preprocessing import Preprocessing
from calib_lightning.data.sources import SPLIT_DISPLAY_NAMES, ArraySource, Source, SourceRows
from calib_lightning.data.twins import TWIN_THUMBNAIL_SIDE, cluster_linked_pairs, twin_clusters

DuplicateDecisions = dict[str, list[list[int]]]
"""The rows that a run has clustered or left out. A key says which of the two, and has a digest of the images."""

_CACHED_FROM = 200  # The clusters of this many images or more are cached on disk.
_THUMBNAILS_PER_TASK = 64  # How many a thread makes at a time.


@dataclass
class Duplicates:
    """The search for twins, which are copies or near copies, in one run's images.

    A run keeps its `decisions`, so that neither other test images nor another machine's rounding changes its splits.
    """

    decisions: DuplicateDecisions = field(default_factory=dict)
    _thumbnails: dict[str, np.ndarray] = field(default_factory=dict)

    def group(self, source: Source) -> None:
        """Merge the `source`'s groups, in place, wherever they hold twins.

        If it has no groups, each image starts as one. A source with neither groups nor twins stays without groups.
        """
        key = f"clusters of {_identity(source)}"
        if key not in self.decisions:
            self.decisions[key] = _clusters_of_several(self.clusters([source])[0])
        clusters = self.decisions[key]
        if not clusters:
            return
        groups = source.groups
        if groups is None:
            groups = np.array([source.name(row) for row in range(len(source.labels))], object)
        names, group_of_row = np.unique(groups, return_inverse=True)
        twin_pairs = np.array([(cluster[0], row) for cluster in clusters for row in cluster]).T  # [2, P]
        merged = cluster_linked_pairs(len(names), group_of_row[twin_pairs])
        merged_names = names[np.unique(merged, return_index=True)[1]]  # Each takes the name of its first group.
        source.groups = merged_names[merged][group_of_row]

    def separated(self, splits: Sequence[SourceRows]) -> list[SourceRows]:
        """Return the training, validation, holdout and test images, with no twin or group in two of them.

        The later split keeps its image, so the test set stays whole. But if a run has made that decision for other
        test images, it stands, and the new test set gives way.
        """
        *fitted, (test_source, test_rows) = splits
        if all(source is test_source or not len(rows) for source, rows in fitted):
            return list(splits)
        key = f"left out of {digest([digest(_identity(source), rows) for source, rows in fitted])}"
        if key not in self.decisions:
            leaking = self._leaking_rows(splits)
            self.decisions[key] = [rows[leaking[place]].tolist() for place, (_, rows) in enumerate(fitted)]
        kept = [
            (source, rows[~np.isin(rows, left_out)])
            for (source, rows), left_out in zip(fitted, self.decisions[key], strict=True)
        ]
        kept.append((test_source, self.unseen((test_source, test_rows), kept, splits)))
        for split, (_, before), (_, after) in zip(SPLIT_DISPLAY_NAMES, splits, kept, strict=True):
            if len(before) and not len(after) and split != "holdout":  # A run can do without that one.
                raise UserError(f"every {split} image has a copy in another split. data.duplicates=keep leaves them in")
        return kept

    def unseen(self, new: SourceRows, seen: Sequence[SourceRows], context: Sequence[SourceRows] = ()) -> np.ndarray:
        """Return those of the `new` rows that have no twin among the `seen` images.

        The sources of the `context` are searched along with theirs.
        """
        _, new_rows = new
        new_clusters, *seen_clusters = self._clusters_of([new, *seen], context)
        return new_rows[~np.isin(new_clusters, np.concatenate(seen_clusters))]

    def clusters(self, sources: Sequence[Source]) -> list[np.ndarray]:
        """Return a cluster number for each image of each source. Twins share theirs, within a source or across them."""
        sizes = [len(source.labels) for source in sources]
        path = cache_folder() / "twins" / f"{digest([_identity(source) for source in sources])}.npy"
        if stored := read_from_cache(path):
            clusters = np.load(io.BytesIO(stored))
        else:
            clusters = twin_clusters(np.concatenate([self._thumbnails_of(source) for source in sources]))
            if sum(sizes) >= _CACHED_FROM:
                for source in sources:
                    source.require_unchanged(np.arange(len(source.labels)))
                file = io.BytesIO()
                np.save(file, clusters)
                write_to_cache(path, file.getvalue())
        return np.split(clusters, np.cumsum(sizes)[:-1])

    def _clusters_of(self, parts: Sequence[SourceRows], context: Sequence[SourceRows] = ()) -> list[np.ndarray]:
        """Return the cluster numbers of each part's rows. The `context`'s sources are searched too, and come first."""
        sources = {id(source): source for source, _ in (*context, *parts)}
        clusters_by_source = dict(zip(sources, self.clusters(list(sources.values())), strict=True))
        return [clusters_by_source[id(source)][rows] for source, rows in parts]

    def _leaking_rows(self, splits: Sequence[SourceRows]) -> list[np.ndarray]:
        """Return, for each split but the last, a mask of its rows that have a twin or a group in a later one."""
        clusters = self._clusters_of(splits)
        masks = []
        for place, (source, rows) in enumerate(splits[:-1]):
            leaks = np.isin(clusters[place], np.concatenate(clusters[place + 1 :]))
            for later_source, later_rows in splits[place + 1 :]:
                if source.groups is not None and later_source.groups is not None:
                    leaks |= pd.Index(source.groups[rows]).isin(later_source.groups[later_rows])
            masks.append(leaks)
        return masks

    def _thumbnails_of(self, source: Source) -> np.ndarray:
        if (identity := _identity(source)) not in self._thumbnails:
            self._thumbnails[identity] = make_thumbnails(source)
        return self._thumbnails[identity]


def make_thumbnails(source: Source) -> np.ndarray:
    """Return grey thumbnails, uint8 [N, side, side]. An unreadable image is left blank, and is reported later."""
    thumbnails = np.zeros((len(source.labels), TWIN_THUMBNAIL_SIDE, TWIN_THUMBNAIL_SIDE), np.uint8)

    def fill(rows: np.ndarray) -> int:
        if isinstance(source, ArraySource):
            thumbnails[rows] = adaptive_avg_pool2d(
                torch.from_numpy(source.pixels[rows]).float().mean(1), TWIN_THUMBNAIL_SIDE
            ).round()
            return len(rows)
        for row in rows.tolist():
            with suppress(DamagedImage), open_checked_image(source, row, page=0) as image:
                image.draft(None, (4 * TWIN_THUMBNAIL_SIDE, 4 * TWIN_THUMBNAIL_SIDE))
                pixel_range = (
                    PixelValues.of(decode_as_shown(image)).usual_range() if has_over_eight_bits(image) else None
                )
                thumbnails[row] = Preprocessing(
                    1, TWIN_THUMBNAIL_SIDE, TWIN_THUMBNAIL_SIDE, squash=True, pixel_range=pixel_range
                ).fit(image)[0]
        return len(rows)

    count = len(thumbnails)
    with ThreadPoolExecutor() as threads, progress(None, "Looking for copies", total=count, unit="image") as bar:
        for done in threads.map(fill, np.array_split(np.arange(count), count // _THUMBNAILS_PER_TASK + 1)):
            bar.update(done)
    return thumbnails


def _identity(source: Source) -> str:
    """Return a digest of all the source's images."""
    rows = np.arange(len(source.labels))
    return digest(source.fingerprint(rows), source.contents(rows))


def _clusters_of_several(clusters: np.ndarray) -> list[list[int]]:
    """Return the rows of each cluster that has more than one, given each row's cluster number."""
    rows = np.flatnonzero(np.bincount(clusters)[clusters] > 1)
    return [members.tolist() for _, members in pd.Series(rows).groupby(clusters[rows])]
