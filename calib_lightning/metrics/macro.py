"""The macro average of several labels' screening metrics, with intervals from resampling the same rows for all."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from calib_lightning.metrics.resampling import Measure, Rows, bootstrap_rows
from calib_lightning.metrics.screening import SCREENING_METRICS, measure_screening


@dataclass(frozen=True)
class ScreenedLabel:
    """One label's answers for the N rows that all labels share."""

    scores: np.ndarray  # [N], higher for a likelier positive
    labels: np.ndarray  # [N]: 0, 1, or −1 where it is not known
    is_flagged: np.ndarray  # [N]
    prevalence: float | None
    summary: dict[str, float]  # Its own metrics and intervals, from `summarise_screening`.

    def measure(self, rows: Rows, counts: np.ndarray) -> dict[str, np.ndarray]:
        """Return each metric [B] under the `counts` [B, n] of these rows. Where one is undefined, its estimate."""
        labels = self.labels[rows]
        weights = counts if labels.min() >= 0 else np.where(labels >= 0, counts, 0)
        measured = measure_screening(self.scores[rows], labels == 1, self.is_flagged[rows], weights, self.prevalence)
        return {name: np.where(np.isnan(values), self.summary[name], values) for name, values in measured.items()}


def summarise_macro_average(
    labels: Sequence[ScreenedLabel], resamples: int, groups: np.ndarray | None = None
) -> dict[str, float]:
    """Return the mean of each of the `SCREENING_METRICS` over the labels that have it, with `_low` and `_high`.

    Each resample draws the same `groups` [N] for all labels, since their errors are correlated. A bootstrap sees no
    doubt in a rare label whose few positives are all found. So the interval is widened to hold the one that the L
    labels' own give if they are independent, whose ends lie √Σₗ (endₗ − estimateₗ)² / L away (Zou and Donner 2008).
    """
    summaries = {
        name: [label.summary for label in labels if np.isfinite(label.summary[name])] for name in SCREENING_METRICS
    }
    defined = [name for name in SCREENING_METRICS if summaries[name]]
    if not defined:
        return {}

    def on_rows(rows: Rows) -> Measure:
        def measure(counts: np.ndarray) -> dict[str, np.ndarray]:
            by_label = [label.measure(rows, counts) for label in labels]
            return {name: np.nanmean([metrics[name] for metrics in by_label], axis=0) for name in defined}

        return measure

    mean = bootstrap_rows(on_rows, len(labels[0].labels), resamples, groups=groups)
    for name in defined:
        if f"{name}_low" in mean:
            gaps = [[row[f"{name}_{end}"] - row[name] for end in ("low", "high")] for row in summaries[name]]
            below, above = np.linalg.norm(gaps, axis=0) / len(gaps)
            mean[f"{name}_low"] = min(mean[f"{name}_low"], mean[name] - float(below))
            mean[f"{name}_high"] = max(mean[f"{name}_high"], mean[name] + float(above))
    return mean
