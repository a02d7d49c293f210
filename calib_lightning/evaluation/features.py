"""A frozen backbone's features of unshifted images, cached on disk so that each is computed once for all runs."""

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

from calib_lightning.base import (
    UserError,
    cache_folder,
    digest,
    progress,
    read_from_cache,
    resolve_precision,
    write_to_cache,
)
from calib_lightning.data import ArraySource, Images, to_unit
from calib_lightning.evaluation.inference import InferenceSettings
from calib_lightning.models import FrozenBackbone, Network, fingerprint_outputs, fingerprints_agree

_CACHE_FORMAT = 2  # The version of the cache's files, which is part of their folder's digest.
_IMAGES_PER_FILE = 512  # The images in one file of the cache. It is the most that a stop can lose.


@dataclass(frozen=True, eq=False)
class Features(Images):
    """Images whose batches are their features, float32 [N, D]."""

    backbone: FrozenBackbone
    inference: InferenceSettings

    @cached_property
    def _cache(self) -> "_Cache":
        """The cache for this backbone, preprocessing, precision and kind of device."""
        fixed_features = self.backbone.fixed_features(self.preprocessing.shape)
        preprocessing = self.preprocessing_identity
        precision = resolve_precision(self.inference.precision, self.device)
        name = digest(_CACHE_FORMAT, self.backbone.digest, preprocessing, precision, self.device.type)
        return _Cache(cache_folder() / "features" / name, fingerprint_outputs(fixed_features))

    def _from_cache(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return features [N, D] for the keys, and the indices of those that the cache lacks, which are left zero."""
        features = np.zeros((len(keys), self.backbone.fixed_features(self.preprocessing.shape).shape[1]), np.float32)
        return features, np.flatnonzero(~self._cache.fill(keys, features))

    def count_uncached(self) -> int:
        """Count the distinct images whose features are not in the cache."""
        _, missing = self._from_cache(np.unique(_content_keys(self)))
        return len(missing)

    @cached_property
    def resident(self) -> Tensor:
        """All the features [N, D], on the device. Those that the cache lacks are computed and added to it."""
        keys, first_index, key_index = np.unique(_content_keys(self), return_index=True, return_inverse=True)
        rows = self.rows[first_index]  # One image for each key.
        features, missing = self._from_cache(keys)
        done = 0
        for computed in self._compute(rows[missing]):
            indices = missing[done : done + len(computed)]
            done += len(computed)
            self.source.require_unchanged(rows[indices])
            features[indices] = computed
            self._cache.add(keys[indices], computed)
        return torch.from_numpy(features[key_index]).to(self.device)

    @torch.no_grad()
    def _compute(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the backbone's features of these rows of the source, a cache file's worth at a time."""
        if not len(rows):
            return
        # A worker may take seconds to start.
        workers = 0 if self.workers is None and len(rows) < _IMAGES_PER_FILE else self.workers
        images = replace(_as_images(self), rows=rows, resident_bytes=0, workers=workers)
        batch_size = self.inference.batch_for(self.backbone, self.preprocessing.shape, self.device)
        parts = []
        with progress(None, "Computing features", total=len(rows), unit="image") as bar:
            for batches_done, pixels in enumerate(images.batches(batch_size), 1):
                parts.append(self.inference.run(self.backbone, to_unit(pixels)).cpu().numpy())
                if not np.isfinite(parts[-1]).all():
                    raise UserError("the frozen backbone gave features that are not finite: check its weights")
                bar.update(len(pixels))
                if batch_size * len(parts) >= _IMAGES_PER_FILE or batch_size * batches_done >= len(rows):
                    yield np.concatenate(parts)
                    parts.clear()


def network_inputs(backbone: FrozenBackbone | None, images: Images, inference: InferenceSettings) -> Images:
    """Return what a network takes as input: the features from its frozen `backbone` if it has one, else the images."""
    if backbone is None:
        return images
    return Features(**_image_fields(images), backbone=backbone, inference=inference)


def count_uncached(backbone: FrozenBackbone | None, parts: Iterable[Images], inference: InferenceSettings) -> int:
    """Count the images that would have to go through this frozen backbone, if there is one."""
    inputs = (network_inputs(backbone, images, inference) for images in parts if len(images))
    return sum(part.count_uncached() for part in inputs if isinstance(part, Features))


def sample_inputs(network: Network, images: Images, count: int) -> Tensor:
    """Return `count` of the images or, for a head on a frozen backbone, as many features that cost no forward pass."""
    if network.frozen_backbone:
        return network.frozen_backbone.fixed_features(images.preprocessing.shape)[:count]
    return to_unit(next(images.batches(count)))


def _image_fields(images: Images) -> dict:
    """Return the values of the fields that `Images` has, without any that a subclass adds."""
    return {field.name: getattr(images, field.name) for field in fields(Images)}


def _as_images(features: Features) -> Images:
    """Return the plain images that these are the features of."""
    return Images(**_image_fields(features))


def _content_keys(images: Images) -> np.ndarray:
    """Return a key for each image's content, int64 [N], so that it is recognised under any name and in any split."""
    if not isinstance(images.source, ArraySource):
        return images.contents
    pixels = images.source.pixels
    shape = str(pixels.shape[1:]).encode()
    hashes = (hashlib.sha256(pixels[row].tobytes() + shape).digest()[:8] for row in images.rows)
    return np.frombuffer(b"".join(hashes), "<i8")


@dataclass(frozen=True)
class _Cache:
    """A folder of features by their images' keys.

    Files are only ever added, so that jobs can share them. It only saves time, so no failure of it stops a job.
    """

    folder: Path
    behaviour: list[float]  # The same weights may have run through other code.

    def fill(self, keys: np.ndarray, features: np.ndarray) -> np.ndarray:
        """Fill in the rows of `features` whose keys are in the cache, and return a mask [N] of those rows."""
        index = pd.Index(keys)
        is_filled = np.zeros(len(keys), bool)
        for path in sorted(self.folder.glob("*.keys")):
            listing = _read_arrays(path)
            if listing is None or not fingerprints_agree(self.behaviour, listing["behaviour"].tolist()):
                continue
            rows = index.get_indexer(listing["keys"])  # -1 for a stored key that was not asked for.
            is_wanted = rows >= 0
            if is_wanted.any() and (stored := _read_arrays(path.with_suffix(".features"))):
                features[rows[is_wanted]] = stored["features"][is_wanted]
                is_filled[rows[is_wanted]] = True
        return is_filled

    def add(self, keys: np.ndarray, features: np.ndarray) -> None:
        """Store the features. Their keys get a file of their own, so that looking for an image reads no features."""
        stem = self.folder / digest(keys, self.behaviour)
        write_to_cache(stem.with_suffix(".features"), save({"features": features}))
        write_to_cache(stem.with_suffix(".keys"), save({"keys": keys, "behaviour": np.array(self.behaviour)}))


def _read_arrays(path: Path) -> dict[str, np.ndarray] | None:
    """Return the arrays in a file of the cache, or None if it cannot be read."""
    return load(content) if (content := read_from_cache(path)) else None
