"""The rows of results.csv as W&B's metrics, named `<section>/<metric>/<predictor>`."""

from collections.abc import Iterator, Sequence

import pandas as pd

from calib_lightning.analysis import clean_rows, split_into_benchmarks
from calib_lightning.corruptions import COMMON_CORRUPTIONS
from calib_lightning.metrics import HEADLINE_METRICS, SCREENING_METRICS

# What each section is plotted against. Images of different origins, and different norms, are never pooled.
SECTION_AXES = {
    "generated_cifar": "severity",
    "generated_imagenet": "severity",
    "published": "severity",
    "attacked_linf": "budget",
    "attacked_l2": "budget",
}


def summary_metrics(results: pd.DataFrame, custom: Sequence[str] = ()) -> dict[str, float]:
    """Return the metrics for the W&B run's summary: those of the clean images and of each further test set.

    Beside the headline metrics they are those of a positive class, and the user's `custom` ones.
    """
    names = [name for name in dict.fromkeys([*HEADLINE_METRICS, *SCREENING_METRICS, *custom]) if name in results]
    metrics = _named_metrics("clean", clean_rows(results), names)
    for name, rows in results[results["source"] == "test_set"].groupby("shift"):
        metrics |= _named_metrics(f"test_sets/{name}", rows.set_index("predictor"), names)
    return metrics


def curve_points(results: pd.DataFrame) -> Iterator[dict[str, float]]:
    """Yield the points of each section's curves, starting with the clean images at 0.

    A severity's point is the mean over corruptions, and a budget's is the worst case over attacks.
    """
    tables_by_section = {}
    for benchmark in split_into_benchmarks(results):
        common = benchmark.rows[benchmark.rows["shift"].isin(COMMON_CORRUPTIONS)]
        rows = common if len(common) else benchmark.rows
        tables_by_section[benchmark.name] = rows.groupby(["severity", "predictor"])[HEADLINE_METRICS].mean()
    attacked = results[~results["threat"].isin(["none", "fresh_draws"])]
    for norm, rows in attacked.groupby("norm"):
        worst_last = rows.sort_values("threat", key=lambda threat: threat == "worst")
        tables_by_section[f"attacked_{norm}"] = worst_last.groupby(["epsilon", "predictor"])[HEADLINE_METRICS].last()
    for section, table in tables_by_section.items():
        yield {SECTION_AXES[section]: 0, **_named_metrics(section, clean_rows(results))}
        for level, rows in table.groupby(level=0):
            yield {SECTION_AXES[section]: float(level), **_named_metrics(section, rows.droplevel(0))}


def _named_metrics(section: str, rows: pd.DataFrame, metrics: Sequence[str] = HEADLINE_METRICS) -> dict[str, float]:
    """Return these metrics of `rows`, which are indexed by predictor, under their names in W&B."""
    return {f"{section}/{metric}/{name}": float(rows.at[name, metric]) for metric in metrics for name in rows.index}
