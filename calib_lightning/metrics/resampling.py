"""95% percentile intervals. A `Measure` maps `counts` [B, N] to each of its metrics [B]."""

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache

import numpy as np
from scipy.special import ndtri, stdtrit

Measure = Callable[[np.ndarray], dict[str, np.ndarray]]
Rows = np.ndarray | slice

_CALIBRATION_ERRORS = {"ece", "mce", "ece_equal_mass", "ece_classwise", "ece_smooth"}
_HIGHEST = {"nll": np.inf, "brier": 2}  # Any other metric is a share.
_COUNTS_AT_ONCE, _COUNTS_CACHED = 1_000_000, 50_000_000
_PLAIN_UP_TO = 50_000  # Rows.
_SUBSET, _RESAMPLES_OF_A_SUBSET = 20_000, 100


def resample(strata: list[int], resamples: int, seed: int) -> Iterator[np.ndarray]:
    """Bootstrap counts [B, N], a few resamples at a time. Each stratum of rows is resampled within itself."""
    draw = _cached if sum(strata) * resamples <= _COUNTS_CACHED else _draw
    return (counts.astype(np.float64) for counts in draw(tuple(strata), resamples, seed))


@lru_cache(maxsize=2)
def _cached(strata: tuple[int, ...], resamples: int, seed: int) -> list[np.ndarray]:
    """Most records of a study are of one size, and so get the same counts."""
    return list(_draw(strata, resamples, seed))


def _draw(strata: tuple[int, ...], resamples: int, seed: int) -> Iterator[np.ndarray]:
    generator = np.random.default_rng(seed)
    rows = sum(strata)
    at_once = max(1, _COUNTS_AT_ONCE // rows)
    for done in range(0, resamples, at_once):
        batch = min(at_once, resamples - done)
        starts = np.cumsum([0, *strata[:-1]]) + np.arange(batch)[:, None] * rows
        picks = [generator.integers(size, size=(batch, size)) + starts[:, [i]] for i, size in enumerate(strata)]
        yield np.bincount(np.hstack(picks).ravel(), minlength=batch * rows).reshape(batch, rows).astype(np.uint8)


def _resample_groups(strata: list[int], groups: np.ndarray, resamples: int, seed: int) -> Iterator[np.ndarray]:
    """Each row counts as often as its group is drawn, so the totals differ from one resample to the next."""
    codes = [np.unique(each, return_inverse=True)[1] for each in np.split(groups, np.cumsum(strata[:-1], dtype=int))]
    sizes = [int(each.max()) + 1 for each in codes]
    units = np.concatenate([each + start for each, start in zip(codes, np.cumsum([0, *sizes[:-1]]), strict=True)])
    step = max(1, _COUNTS_AT_ONCE // len(units))
    for counts in resample(sizes, resamples, seed) if sum(sizes) > 1 else ():
        yield from (counts[start : start + step].take(units, 1) for start in range(0, len(counts), step))


def bootstrap(
    measure: Measure, strata: list[int], resamples: int, seed: int = 0, groups: np.ndarray | None = None
) -> dict[str, float]:
    """The metrics, then `<metric>_low` and `<metric>_high` unless `resamples` is 0. `groups` [N] are drawn whole."""
    counts = resample(strata, resamples, seed) if groups is None else _resample_groups(strata, groups, resamples, seed)
    widening = 1 if groups is None else _widening(len(np.unique(groups)))
    return _with_intervals(_estimate(measure, sum(strata)), map(measure, counts), widening)


def _widening(groups: int) -> float:
    """A bootstrap of few groups spreads too little, and takes that spread for known. Student's t allows for both."""
    return stdtrit(groups - 1, 0.975) / ndtri(0.975) * np.sqrt(groups / (groups - 1)) if groups > 1 else 1


def bootstrap_rows(
    on_rows: Callable[[Rows], Measure], rows: int, resamples: int, seed: int = 0, groups: np.ndarray | None = None
) -> dict[str, float]:
    """The same for one stratum, at a cost that stops growing with it. `on_rows` gives the measure of some of the rows.

    Many rows get the bag of little bootstraps (Kleiner et al. 2014): resamples of full size from small subsets, whose
    spread about their own centre stands in for the spread about the estimate.
    """
    if rows <= _PLAIN_UP_TO or not resamples or groups is not None:
        return bootstrap(on_rows(slice(None)), [rows], resamples, seed, groups)
    generator, estimates = np.random.default_rng(seed), _estimate(on_rows(slice(None)), rows)
    # Drawn once, since in each subset they fall on other rows.
    counts = generator.multinomial(rows, np.full(_SUBSET, 1 / _SUBSET), _RESAMPLES_OF_A_SUBSET).astype(np.float64)

    def little() -> dict[str, np.ndarray]:
        found = on_rows(generator.choice(rows, _SUBSET, replace=False))(counts)
        return {name: np.maximum(each - np.median(each) + estimates[name], 0) for name, each in found.items()}

    return _with_intervals(estimates, (little() for _ in range(0, resamples, _RESAMPLES_OF_A_SUBSET)))


def _estimate(measure: Measure, rows: int) -> dict[str, float]:
    return {name: float(value[0]) for name, value in measure(np.ones((1, rows))).items()}


def _with_intervals(
    estimates: dict[str, float], resampled: Iterable[dict[str, np.ndarray]], widening: float = 1
) -> dict[str, float]:
    """Resampling adds noise to every bin, which inflates a calibration error: for a well-calibrated model, the plain
    interval can lie wholly above the estimate. Those intervals are moved so that their median is the estimate.
    """
    batches = list(resampled)
    intervals: dict[str, float] = {}
    for name, estimate in estimates.items() if batches else ():
        bounds = np.quantile(np.concatenate([batch[name] for batch in batches]), [0.025, 0.5, 0.975])
        if widening != 1:
            bounds = np.clip(bounds[1] + widening * (bounds - bounds[1]), 0, _HIGHEST.get(name, 1))
        if name in _CALIBRATION_ERRORS:
            bounds = np.clip(bounds - bounds[1] + estimate, 0, 1)
        intervals |= {f"{name}_low": float(bounds[0]), f"{name}_high": float(bounds[2])}
    return estimates | intervals
