"""Bootstrap resamples and their 95% percentile intervals. A `Measure` maps `counts` [B, N] to each metric [B]."""

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache

import numpy as np
from scipy.special import ndtri, stdtrit

Measure = Callable[[np.ndarray], dict[str, np.ndarray]]
Rows = np.ndarray | slice

_CALIBRATION_ERRORS = {"ece", "mce", "ece_equal_mass", "ece_classwise", "ece_smooth"}
_UPPER_LIMITS = {"nll": np.inf, "brier": 2}  # Any other of ours is a share.
_COUNTS_AT_ONCE = 1_000_000  # The entries of one batch of counts [B, N].
_COUNTS_CACHED = 50_000_000  # The most entries that are kept for the next record.
_PLAIN_UP_TO = 50_000  # More rows than this get the bag of little bootstraps.
_SUBSET = 20_000  # The rows of one little bootstrap.
_RESAMPLES_OF_A_SUBSET = 100


def resample(strata: list[int], resamples: int, seed: int) -> Iterator[np.ndarray]:
    """Yield bootstrap counts [B, N], a few resamples at a time.

    `strata` are the sizes of consecutive runs of rows, each of which is resampled within itself.
    """
    draw = _draw_cached if sum(strata) * resamples <= _COUNTS_CACHED else _draw
    return (counts.astype(np.float64) for counts in draw(tuple(strata), resamples, seed))


def bootstrap(
    measure: Measure, strata: list[int], resamples: int, seed: int = 0, groups: np.ndarray | None = None
) -> dict[str, float]:
    """Return the metrics, then `<metric>_low` and `<metric>_high` unless `resamples` is 0.

    `strata` are the sizes of consecutive runs of rows that are resampled apart. `groups` [N] are drawn whole.
    """
    counts = resample(strata, resamples, seed) if groups is None else _resample_groups(strata, groups, resamples, seed)
    widening = 1 if groups is None else _widening(len(np.unique(groups)))
    return _with_intervals(_estimate(measure, sum(strata)), map(measure, counts), widening)


def bootstrap_rows(
    on_rows: Callable[[Rows], Measure], rows: int, resamples: int, seed: int = 0, groups: np.ndarray | None = None
) -> dict[str, float]:
    """Return what `bootstrap` does for one stratum, at a cost that stops growing with its size.

    `on_rows` gives the measure of some of the rows. Many rows get the bag of little bootstraps (Kleiner et al. 2014):
    resamples of full size from small subsets, whose spread about their own centre stands in for the spread about the
    estimate.
    """
    if rows <= _PLAIN_UP_TO or not resamples or groups is not None:
        return bootstrap(on_rows(slice(None)), [rows], resamples, seed, groups)
    generator = np.random.default_rng(seed)
    estimates = _estimate(on_rows(slice(None)), rows)
    # Drawn once, since in each subset they fall on other rows.
    counts = generator.multinomial(rows, np.full(_SUBSET, 1 / _SUBSET), _RESAMPLES_OF_A_SUBSET).astype(np.float64)

    def little_bootstrap() -> dict[str, np.ndarray]:
        metrics = on_rows(generator.choice(rows, _SUBSET, replace=False))(counts)
        return {name: np.maximum(values - np.median(values) + estimates[name], 0) for name, values in metrics.items()}

    return _with_intervals(estimates, (little_bootstrap() for _ in range(0, resamples, _RESAMPLES_OF_A_SUBSET)))


@lru_cache(maxsize=2)
def _draw_cached(strata: tuple[int, ...], resamples: int, seed: int) -> list[np.ndarray]:
    """Return all the batches of `_draw`, and keep them: most records of a study are of one size, and so share them."""
    return list(_draw(strata, resamples, seed))


def _draw(strata: tuple[int, ...], resamples: int, seed: int) -> Iterator[np.ndarray]:
    """Yield batches of uint8 counts [B, N], with each stratum drawn with replacement from itself."""
    generator = np.random.default_rng(seed)
    rows = sum(strata)
    at_once = max(1, _COUNTS_AT_ONCE // rows)
    for done in range(0, resamples, at_once):
        batch = min(at_once, resamples - done)
        starts = np.cumsum([0, *strata[:-1]]) + np.arange(batch)[:, None] * rows
        picks = [generator.integers(size, size=(batch, size)) + starts[:, [i]] for i, size in enumerate(strata)]
        yield np.bincount(np.hstack(picks).ravel(), minlength=batch * rows).reshape(batch, rows).astype(np.uint8)


def _resample_groups(strata: list[int], groups: np.ndarray, resamples: int, seed: int) -> Iterator[np.ndarray]:
    """Yield counts [B, N] in which each row counts as often as its group is drawn. One group alone yields none.

    The totals differ from one resample to the next.
    """
    groups_by_stratum = np.split(groups, np.cumsum(strata[:-1], dtype=int))
    codes_by_stratum = [np.unique(stratum, return_inverse=True)[1] for stratum in groups_by_stratum]
    group_counts = [int(codes.max()) + 1 for codes in codes_by_stratum]
    if sum(group_counts) <= 1:
        return
    offsets = np.cumsum([0, *group_counts[:-1]])
    group_of_row = np.concatenate([codes + offset for codes, offset in zip(codes_by_stratum, offsets, strict=True)])
    step = max(1, _COUNTS_AT_ONCE // len(group_of_row))
    for counts in resample(group_counts, resamples, seed):
        for start in range(0, len(counts), step):
            yield counts[start : start + step].take(group_of_row, 1)


def _widening(groups: int) -> float:
    """Return the factor that widens an interval from G groups: (t_{G−1} / z) √(G / (G − 1)).

    A bootstrap of few groups spreads too little, and takes that spread for known. The factor allows for both.
    """
    return stdtrit(groups - 1, 0.975) / ndtri(0.975) * np.sqrt(groups / (groups - 1)) if groups > 1 else 1


def _estimate(measure: Measure, rows: int) -> dict[str, float]:
    """Return the metrics of the sample itself, in which each row counts once."""
    return {name: float(value[0]) for name, value in measure(np.ones((1, rows))).items()}


def _with_intervals(
    estimates: dict[str, float], resampled: Iterable[dict[str, np.ndarray]], widening: float = 1
) -> dict[str, float]:
    """Return the `estimates` with the percentile intervals of their `resampled` values, if there are any.

    Resampling adds noise to every bin, which inflates a calibration error: for a well-calibrated model, the plain
    interval can lie wholly above the estimate. Those intervals are moved so that their median is the estimate.
    """
    batches = list(resampled)
    if not batches:
        return estimates
    intervals: dict[str, float] = {}
    for name, estimate in estimates.items():
        values = np.concatenate([batch[name] for batch in batches])
        bounds = np.quantile(values, [0.025, 0.5, 0.975])
        if widening != 1:
            bounds = bounds[1] + widening * (bounds - bounds[1])
            limit = _UPPER_LIMITS.get(name, 1)
            if values.min() >= 0 and values.max() <= limit + 1e-9:  # A user's own metric may have any range.
                bounds = bounds.clip(0, limit)
        if name in _CALIBRATION_ERRORS:
            bounds = np.clip(bounds - bounds[1] + estimate, 0, 1)
        intervals |= {f"{name}_low": float(bounds[0]), f"{name}_high": float(bounds[2])}
    return estimates | intervals
