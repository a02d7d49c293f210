"""The rows of results.csv as W&B's metrics, named `<section>/<metric>/<predictor>`."""

from collections.abc import Iterator

import pandas as pd

from calib_lightning.analysis import benchmarks, clean_rows
from calib_lightning.corruptions import COMMON
from calib_lightning.metrics import HEADLINE

# What each section is plotted against. Images of different origins, and different norms, are never pooled.
AXES = {
    "generated_cifar": "severity",
    "generated_imagenet": "severity",
    "published": "severity",
    "attacked_linf": "budget",
    "attacked_l2": "budget",
}


def _named(section: str, rows: pd.DataFrame) -> dict[str, float]:
    """`rows` are indexed by predictor."""
    return {f"{section}/{metric}/{name}": float(rows.at[name, metric]) for metric in HEADLINE for name in rows.index}


def summary(results: pd.DataFrame) -> dict[str, float]:
    """The clean images, and each further test set."""
    found = _named("clean", clean_rows(results))
    for name, rows in results[results["source"] == "test_set"].groupby("shift"):
        found |= _named(f"test_sets/{name}", rows.set_index("predictor"))
    return found


def series(results: pd.DataFrame) -> Iterator[dict[str, float]]:
    """A point for each severity, as the mean over corruptions, and for each budget, as the worst case over attacks."""
    levels = {}
    for benchmark in benchmarks(results):
        common = benchmark.rows[benchmark.rows["shift"].isin(COMMON)]
        levels[benchmark.name] = (
            (common if len(common) else benchmark.rows).groupby(["severity", "predictor"])[HEADLINE].mean()
        )
    attacked = results[~results["threat"].isin(["none", "fresh_draws"])]
    for norm, rows in attacked.groupby("norm"):
        worst_last = rows.sort_values("threat", key=lambda threat: threat == "worst")
        levels[f"attacked_{norm}"] = worst_last.groupby(["epsilon", "predictor"])[HEADLINE].last()
    for section, table in levels.items():
        yield {AXES[section]: 0, **_named(section, clean_rows(results))}
        for level, rows in table.groupby(level=0):
            yield {AXES[section]: float(level), **_named(section, rows.droplevel(0))}
