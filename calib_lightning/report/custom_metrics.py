"""Users' own metrics. Their values are stored with the records, since a later report lacks their code."""

from collections.abc import Iterable, Mapping

import numpy as np

from calib_lightning.base.hashing import digest
from calib_lightning.contracts import Metric
from calib_lightning.metrics.bootstrap import bootstrap
from calib_lightning.store.records import Record, Records

_FILE = "custom_metrics"


def measure_custom(records: Records, every: Iterable[Record], metrics: Mapping[str, Metric], resamples: int) -> None:
    """Stores each metric of each record in `every`, with its bootstrap interval."""
    values = {_key(record): _with_intervals(record, records.groups(record), metrics, resamples) for record in every}
    records.write(_FILE, {"names": list(metrics), "values": values})


def custom_metrics(records: Records) -> list[str]:
    return (records.read(_FILE) or {}).get("names", [])


class CustomValues:
    """What `measure_custom` stored, by record."""

    def __init__(self, records: Records) -> None:
        self._values = (records.read(_FILE) or {}).get("values", {})

    def of(self, record: Record) -> dict[str, float]:
        return self._values.get(_key(record), {}) if self._values else {}


def _key(record: Record) -> str:
    return digest(record.log_probs, record.labels)


def _with_intervals(
    record: Record, groups: np.ndarray | None, metrics: Mapping[str, Metric], resamples: int
) -> dict[str, float]:
    probs, rows = np.exp(record.log_probs, dtype=np.float64), np.arange(len(record.labels))

    def measure(counts: np.ndarray) -> dict[str, np.ndarray]:
        samples = [rows.repeat(each) for each in counts.astype(int)]
        return {
            name: np.array([metric(probs[sample], record.labels[sample]) for sample in samples], np.float64)
            for name, metric in metrics.items()
        }

    return bootstrap(measure, [len(rows)], resamples, groups=groups)
