"""Noticing that a model's outputs and the labels number the classes differently."""

import numpy as np

_GAIN = 0.2  # In accuracy. A smaller one may come from a model that confuses two classes.


def better_order(answers: np.ndarray, labels: np.ndarray, classes: int) -> tuple[np.ndarray, float] | None:
    """The label that each output seems to mean, with the accuracy that this gives, if it is far above the present one.

    It tries the usual slips, and an order that is learnt on one half of the rows and tried on the other.
    """
    places = np.arange(classes)
    as_text = np.array(sorted(places, key=str))
    slips = [np.roll(places, 1), np.roll(places, -1), places[::-1], as_text, np.argsort(as_text)]
    tried = [(order, order[answers] == labels) for order in slips]
    half = np.random.default_rng(0).random(len(labels)) < 0.5
    learnt = [_learnt(answers[rows], labels[rows], classes)[answers] == labels for rows in (half, ~half)]
    tried.append((_learnt(answers, labels, classes), np.where(half, learnt[1], learnt[0])))

    (order, right), before = max(tried, key=lambda each: each[1].sum()), answers == labels
    gained, changed = right.sum() - before.sum(), (right != before).sum()
    if gained < max(_GAIN * len(labels), 3 * np.sqrt(changed), 1):  # Three deviations of McNemar's test.
        return None
    return order, float((order[answers] == labels).mean())


def _learnt(answers: np.ndarray, labels: np.ndarray, classes: int) -> np.ndarray:
    """Pairs outputs with labels, the commonest pair first."""
    pairs, counts = np.unique(answers * classes + labels, return_counts=True)
    order, free = np.full(classes, -1), np.ones(classes, bool)
    commonest = pairs[np.argsort(-counts, kind="stable")[: 4 * classes]]
    for output, label in zip(*np.divmod([*commonest, *(np.arange(classes) * (classes + 1))], classes), strict=True):
        if order[output] < 0 and free[label]:
            order[output], free[label] = label, False
    order[order < 0] = np.flatnonzero(free)
    return order
