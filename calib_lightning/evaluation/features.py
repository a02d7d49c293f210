"""A frozen backbone's features of images as they are. Each image goes through it once, whichever run asks."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from safetensors.numpy import load, save
from torch import Tensor

from calib_lightning.base import UserError, cache_folder, digest, progress, read_from_cache, resolved, write_to_cache
from calib_lightning.data import ArraySource, Images, to_unit
from calib_lightning.evaluation.inference import InferenceSettings
from calib_lightning.models import FrozenBackbone, Network, agree, behaviour_in

_FORMAT = 2
_IN_A_FILE = 512  # Images. It is the most that a stop can lose.


@dataclass(frozen=True, eq=False)
class Features(Images):
    """Images whose batches are their features, float32 [N, D]."""

    backbone: FrozenBackbone
    inference: InferenceSettings

    @cached_property
    def _cache(self) -> "_Cache":
        fixed, shape = self.backbone.fixed_features(self.preprocessing.shape), self.preprocessing.stored()
        precision = resolved(self.inference.precision, self.device)
        folder = cache_folder() / "features" / digest(_FORMAT, self.backbone.digest, shape, precision, self.device.type)
        return _Cache(folder, behaviour_in(fixed))

    def _from_cache(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns features [N, D] for the keys, and the places of those that the cache lacks, which are zero."""
        features = np.zeros((len(keys), self.backbone.fixed_features(self.preprocessing.shape).shape[1]), np.float32)
        return features, np.flatnonzero(~self._cache.fill(keys, features))

    def count_uncached(self) -> int:
        return len(self._from_cache(np.unique(_keys(self)))[1])

    @cached_property
    def resident(self) -> Tensor:
        keys, first, place = np.unique(_keys(self), return_index=True, return_inverse=True)
        (found, missing), done = self._from_cache(keys), 0
        for features in self._computed(self.rows[first[missing]]):
            some, done = missing[done : done + len(features)], done + len(features)
            self.source.require_unchanged(self.rows[first[some]])
            found[some] = features
            self._cache.add(keys[some], features)
        return torch.from_numpy(found[place]).to(self.device)

    @torch.no_grad()
    def _computed(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        """A file's worth at a time."""
        if not len(rows):
            return
        # A worker may take seconds to start.
        workers = 0 if self.workers is None and len(rows) < _IN_A_FILE else self.workers
        images, parts = replace(_as_images(self), rows=rows, resident_bytes=0, workers=workers), []
        size = self.inference.batch_for(self.backbone, self.preprocessing.shape, self.device)
        with progress(None, "Computing features", total=len(rows), unit="image") as bar:
            for index, pixels in enumerate(images.batches(size), 1):
                parts.append(self.inference.run(self.backbone, to_unit(pixels)).cpu().numpy())
                if not np.isfinite(parts[-1]).all():
                    raise UserError("the frozen backbone gave features that are not finite: check its weights")
                bar.update(len(pixels))
                if size * len(parts) >= _IN_A_FILE or size * index >= len(rows):
                    yield np.concatenate(parts)
                    parts.clear()


def inputs_for(backbone: FrozenBackbone | None, images: Images, inference: InferenceSettings) -> Images:
    """The images as a network takes them that has this frozen backbone, or none."""
    return images if backbone is None else Features(**_fields(images), backbone=backbone, inference=inference)


def count_uncached(backbone: FrozenBackbone | None, parts: Iterable[Images], inference: InferenceSettings) -> int:
    """Counts the images that would have to go through this frozen backbone, if there is one."""
    inputs = (inputs_for(backbone, images, inference) for images in parts if len(images))
    return sum(each.count_uncached() for each in inputs if isinstance(each, Features))


def sample_inputs(network: Network, images: Images, count: int) -> Tensor:
    """A few of the images or, for a head on a frozen backbone, as many features that cost no pass."""
    if network.frozen_backbone:
        return network.frozen_backbone.fixed_features(images.preprocessing.shape)[:count]
    return to_unit(next(images.batches(count)))


def _fields(images: Images) -> dict:
    return {field.name: getattr(images, field.name) for field in fields(Images)}


def _as_images(features: Features) -> Images:
    return Images(**_fields(features))


def _keys(images: Images) -> np.ndarray:
    """int64 [N], by content, so that an image is known under any name and in any split."""
    if not isinstance(images.source, ArraySource):
        return images.contents
    pixels = images.source.pixels
    each = (hashlib.sha256(pixels[row].tobytes() + str(pixels.shape[1:]).encode()).digest()[:8] for row in images.rows)
    return np.frombuffer(b"".join(each), "<i8")


@dataclass(frozen=True)
class _Cache:
    """Files that are only ever added, so that jobs can share them. It saves time, so no failure of it stops a job."""

    folder: Path
    behaviour: list[float]  # The same weights may have run through other code.

    def fill(self, keys: np.ndarray, features: np.ndarray) -> np.ndarray:
        """Sets the rows of `features` that it has, and returns which those are."""
        index, known = pd.Index(keys), np.zeros(len(keys), bool)
        for path in sorted(self.folder.glob("*.keys")):
            if (listing := _read_arrays(path)) is None or not agree(self.behaviour, listing["behaviour"].tolist()):
                continue
            rows = index.get_indexer(listing["keys"])
            if (rows >= 0).any() and (stored := _read_arrays(path.with_suffix(".features"))):
                features[rows[rows >= 0]], known[rows[rows >= 0]] = stored["features"][rows >= 0], True
        return known

    def add(self, keys: np.ndarray, features: np.ndarray) -> None:
        """The keys have a file of their own, so that looking for an image reads no features."""
        stem = self.folder / digest(keys, self.behaviour)
        write_to_cache(stem.with_suffix(".features"), save({"features": features}))
        write_to_cache(stem.with_suffix(".keys"), save({"keys": keys, "behaviour": np.array(self.behaviour)}))


def _read_arrays(path: Path) -> dict[str, np.ndarray] | None:
    return load(content) if (content := read_from_cache(path)) else None
