"""Finding copies and near copies among images, from their thumbnails.

No fixed distance will do, since in some sets all images look alike. Two are twins if they are far closer to each other
than either is to its 20th nearest image. That misses mirror images, crops, and clusters of over 20 unequal copies.
"""

from collections.abc import Iterator

import numpy as np
import scipy

TWIN_THUMBNAIL_SIDE = 32  # A thumbnail's side, in pixels.
_NEIGHBOUR = 20  # The distance to this nearest neighbour is an image's yardstick.
_CLOSENESS = 0.15  # Twins are closer than this share of both their yardsticks.
_LEAF = 2048  # A set of more images is searched within the leaves of random trees, so that time grows linearly.
_TREES = 4  # How many such trees are searched.
_SKETCH_SIDE = 8  # The side of the smaller thumbnails by which a tree divides the images.


def twin_clusters(thumbnails: np.ndarray) -> np.ndarray:
    """Return each image's cluster number [N], from grey uint8 thumbnails [N, side, side]. A blank has no twin."""
    first_seen: dict[bytes, int] = {}
    not_blank = np.flatnonzero(np.ptp(thumbnails, axis=(1, 2)))
    # For each image, the first that has exactly its thumbnail.
    originals = np.array([first_seen.setdefault(thumbnails[row].tobytes(), row) for row in not_blank.tolist()], int)
    distinct = np.unique(originals)
    near_pairs = distinct[_near_pairs(thumbnails[distinct])]
    return cluster_linked_pairs(len(thumbnails), np.hstack([np.stack([not_blank, originals]), near_pairs]))


def cluster_linked_pairs(count: int, pairs: np.ndarray) -> np.ndarray:
    """Return the cluster number of each of `count` items, given the pairs [2, P] that belong together."""
    links = scipy.sparse.coo_array((np.ones(pairs.shape[1], bool), tuple(pairs)), (count, count))
    return scipy.sparse.csgraph.connected_components(links, directed=False)[1]


def _near_pairs(thumbnails: np.ndarray) -> np.ndarray:
    """Return the pairs [2, P] of rows that are within each other's reach, a share of the distance to a neighbour."""
    reach = np.full(len(thumbnails), np.inf)
    pairs = [np.zeros((2, 0), int)]
    distances = [np.zeros(0)]
    for rows in _leaves(thumbnails):
        points = _unit_vectors(thumbnails[rows])
        apart = np.sqrt(np.maximum(2 - 2 * points @ points.T, 0))  # ‖a − b‖² = 2 − 2 a·b for unit vectors.
        neighbour = min(_NEIGHBOUR, len(rows) - 1)
        reach[rows] = np.minimum(reach[rows], _CLOSENESS * np.partition(apart, neighbour, axis=1)[:, neighbour])
        close = np.nonzero(apart < reach[rows, None])
        pairs.append(rows[np.stack(close)])
        distances.append(apart[close])
    candidates = np.hstack(pairs)
    return candidates[:, np.concatenate(distances) < reach[candidates].min(axis=0)]


def _leaves(thumbnails: np.ndarray) -> Iterator[np.ndarray]:
    """Yield sets of rows that look alike, the leaves of random projection trees. Twins very likely share one."""
    all_rows = np.arange(len(thumbnails))
    if len(thumbnails) <= _LEAF:
        if len(all_rows):
            yield all_rows
        return
    blocks = thumbnails.reshape(
        -1, _SKETCH_SIDE, TWIN_THUMBNAIL_SIDE // _SKETCH_SIDE, _SKETCH_SIDE, TWIN_THUMBNAIL_SIDE // _SKETCH_SIDE
    )
    sketches = _unit_vectors(blocks.mean(axis=(2, 4), dtype=np.float32))
    generator = np.random.default_rng(0)
    pending = [all_rows] * _TREES
    while pending:
        if len(rows := pending.pop()) <= _LEAF:
            yield rows
            continue
        # Halve the rows along the line through two of them.
        one, other = sketches[generator.choice(rows, 2, replace=False)]
        pending += np.array_split(rows[np.argsort(sketches[rows] @ (one - other), kind="stable")], 2)


def _unit_vectors(images: np.ndarray) -> np.ndarray:
    """Return each image as a vector of zero mean and unit length, so that brightness and contrast do not count."""
    points = images.reshape(len(images), -1).astype(np.float32)
    points -= points.mean(axis=1, keepdims=True)
    return points / np.linalg.norm(points, axis=1, keepdims=True).clip(1e-6)
