"""The user's own metrics. They are computed where their code is at hand, and stored beside the records."""

from collections.abc import Iterable, Mapping

import numpy as np

from calib_lightning.base import digest
from calib_lightning.contracts import Metric
from calib_lightning.metrics import bootstrap
from calib_lightning.runs import Record, Records

_CUSTOM_METRICS_FILE = "custom_metrics"


def measure_custom_metrics(
    records: Records, to_measure: Iterable[Record], metrics: Mapping[str, Metric], resamples: int
) -> None:
    """Compute and store the user's `metrics` for each record in `to_measure`, with bootstrap intervals."""
    values = {
        _outputs_digest(record): _custom_summary(record, records.groups(record), metrics, resamples)
        for record in to_measure
    }
    records.write(_CUSTOM_METRICS_FILE, {"names": list(metrics), "values": values})


def custom_metric_names(records: Records) -> list[str]:
    """Return the names of the user's metrics that `measure_custom_metrics` stored."""
    return (records.read(_CUSTOM_METRICS_FILE) or {}).get("names", [])


class CustomValues:
    """The values of the user's metrics that `measure_custom_metrics` stored, by record."""

    def __init__(self, records: Records) -> None:
        self._values = (records.read(_CUSTOM_METRICS_FILE) or {}).get("values", {})

    def of(self, record: Record) -> dict[str, float]:
        return self._values.get(_outputs_digest(record), {}) if self._values else {}


def _custom_summary(
    record: Record, groups: np.ndarray | None, metrics: Mapping[str, Metric], resamples: int
) -> dict[str, float]:
    """Return the user's metrics of one record, with intervals. Each metric is called once for each resample."""
    probs = np.exp(record.log_probs, dtype=np.float64)
    rows = np.arange(len(record.labels))

    def measure(counts: np.ndarray) -> dict[str, np.ndarray]:
        samples = [rows.repeat(repeats) for repeats in counts.astype(int)]
        return {
            name: np.array([metric(probs[sample], record.labels[sample]) for sample in samples], np.float64)
            for name, metric in metrics.items()
        }

    return bootstrap(measure, [len(rows)], resamples, groups=groups)


def _outputs_digest(record: Record) -> str:
    return digest(record.log_probs, record.labels)
