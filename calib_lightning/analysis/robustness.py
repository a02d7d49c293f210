"""Summaries over corruptions: the numbers of the report's section on them."""

from collections.abc import Iterator
from dataclasses import dataclass

import pandas as pd

from calib_lightning.corruptions import ALL_CORRUPTIONS, COMMON_CORRUPTIONS, EXTRA_CORRUPTIONS
from calib_lightning.metrics import HEADLINE_METRICS


@dataclass(frozen=True)
class Benchmark:
    """Results on corrupted images of one origin. Published and generated images are never pooled."""

    source: str
    constants: str
    rows: pd.DataFrame  # Only conditions that every predictor here has, so that means compare like with like.
    left_out: int  # Conditions that some predictor lacks.
    baseline: str | None  # The predictor that corruption errors are relative to.

    @property
    def name(self) -> str:
        return f"{self.source}_{self.constants}".removesuffix("_none")

    @property
    def predictors(self) -> list[str]:
        return list(self.rows["predictor"].unique())

    @property
    def corruptions(self) -> list[str]:
        return [name for name in ALL_CORRUPTIONS if name in set(self.rows["shift"])]

    def by_corruption(self) -> pd.DataFrame:
        """Return the means over severities by corruption and predictor, then `mean_common` and `mean_extra` of those.

        `corruption_error` is the error divided by the baseline's, so its mean is Hendrycks and Dietterich's mCE with
        our baseline in AlexNet's place. It is missing, and left out of the means, where the baseline makes no error.
        """
        means = self.rows.groupby(["predictor", "shift"], sort=False)[HEADLINE_METRICS].mean()
        errors = 1 - means["accuracy"]
        if self.baseline:
            baseline_errors = errors[self.baseline].where(lambda error: error > 1e-12)
            means["corruption_error"] = errors.div(baseline_errors, level="shift")
        parts = {name: means.xs(name, level="shift") for name in self.corruptions}
        for title, names in (("mean_common", COMMON_CORRUPTIONS), ("mean_extra", EXTRA_CORRUPTIONS)):
            if present := [parts[name] for name in names if name in parts]:
                parts[title] = pd.concat(present).groupby("predictor", sort=False).mean()
        return pd.concat(parts, names=["corruption"])


def split_into_benchmarks(results: pd.DataFrame, baseline: str | None = None) -> Iterator[Benchmark]:
    """Yield a benchmark for each origin of corrupted images in results.csv."""
    corrupted = results[(results["severity"] > 0) & (results["source"] != "custom")]
    for (source, constants), rows in corrupted.groupby(["source", "constants"]):
        cell = ["shift", "severity", "inputs"]  # With another seed or another number of images, it is another cell.
        complete = rows.groupby(cell)["predictor"].transform("size") == rows["predictor"].nunique()
        if complete.any():
            left_out = len(rows[~complete].groupby(["shift", "severity"]))
            predictors = set(rows["predictor"])
            yield Benchmark(source, constants, rows[complete], left_out, baseline if baseline in predictors else None)


def corruptions_table(all_benchmarks: list[Benchmark]) -> pd.DataFrame | None:
    """Return corruptions.csv, or None if there is no benchmark."""
    parts = {(benchmark.source, benchmark.constants): benchmark.by_corruption() for benchmark in all_benchmarks}
    return pd.concat(parts, names=["source", "constants"]).reset_index() if parts else None
