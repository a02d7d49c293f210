"""Finding copies and near copies among images, from their thumbnails.

No fixed distance will do, since in some sets all images look alike. Two are twins if they are far closer to each other
than either is to its 20th nearest image. That misses mirror images, crops, and clusters of over 20 unequal copies.
"""

from collections.abc import Iterator

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

SIDE = 32
_NEIGHBOUR, _CLOSENESS = 20, 0.15
_LEAF, _TREES = 2048, 4  # A larger set is searched within the leaves of random trees, so that time grows linearly.
_SKETCH_SIDE = 8


def twin_clusters(thumbnails: np.ndarray) -> np.ndarray:
    """Returns each image's cluster [N], from grey uint8 [N, SIDE, SIDE]. A blank image has no twin."""
    first_seen: dict[bytes, int] = {}
    shown = np.flatnonzero(np.ptp(thumbnails, axis=(1, 2)))
    originals = np.array([first_seen.setdefault(thumbnails[row].tobytes(), row) for row in shown.tolist()], int)
    distinct = np.unique(originals)
    near = distinct[_near_pairs(thumbnails[distinct])]
    return linked(len(thumbnails), np.hstack([np.stack([shown, originals]), near]))


def linked(count: int, pairs: np.ndarray) -> np.ndarray:
    """Returns the number [count] of each item's cluster, where these pairs [2, P] belong together."""
    links = coo_array((np.ones(pairs.shape[1], bool), tuple(pairs)), (count, count))
    return connected_components(links, directed=False)[1]


def _near_pairs(thumbnails: np.ndarray) -> np.ndarray:
    reach, pairs, distances = np.full(len(thumbnails), np.inf), [np.zeros((2, 0), int)], [np.zeros(0)]
    for rows in _leaves(thumbnails):
        points = _unit_vectors(thumbnails[rows])
        apart = np.sqrt(np.maximum(2 - 2 * points @ points.T, 0))
        place = min(_NEIGHBOUR, len(rows) - 1)
        reach[rows] = np.minimum(reach[rows], _CLOSENESS * np.partition(apart, place, axis=1)[:, place])
        close = np.nonzero(apart < reach[rows, None])
        pairs.append(rows[np.stack(close)])
        distances.append(apart[close])
    candidates = np.hstack(pairs)
    return candidates[:, np.concatenate(distances) < reach[candidates].min(axis=0)]


def _leaves(thumbnails: np.ndarray) -> Iterator[np.ndarray]:
    """Yields sets of rows that look alike. Twins share at least one, with high probability."""
    everything = np.arange(len(thumbnails))
    if len(thumbnails) <= _LEAF:
        yield from [everything] if len(everything) else []
        return
    blocks = thumbnails.reshape(-1, _SKETCH_SIDE, SIDE // _SKETCH_SIDE, _SKETCH_SIDE, SIDE // _SKETCH_SIDE)
    sketches, generator = _unit_vectors(blocks.mean(axis=(2, 4), dtype=np.float32)), np.random.default_rng(0)
    pending = [everything] * _TREES
    while pending:
        if len(rows := pending.pop()) <= _LEAF:
            yield rows
            continue
        one, other = sketches[generator.choice(rows, 2, replace=False)]
        pending += np.array_split(rows[np.argsort(sketches[rows] @ (one - other), kind="stable")], 2)


def _unit_vectors(images: np.ndarray) -> np.ndarray:
    """Returns each with zero mean and unit length, so that brightness and contrast do not count."""
    points = images.reshape(len(images), -1).astype(np.float32)
    points -= points.mean(axis=1, keepdims=True)
    return points / np.linalg.norm(points, axis=1, keepdims=True).clip(1e-6)
