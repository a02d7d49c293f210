"""The metrics of records. Their intervals take a second each, so they are found in threads, and only once."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

from joblib import Parallel, cpu_count, delayed
from threadpoolctl import threadpool_limits

from calib_lightning.base.errors import UserError
from calib_lightning.base.hashing import digest
from calib_lightning.metrics.outcomes import Outcomes
from calib_lightning.metrics.summary import summarise
from calib_lightning.runtime import distributed
from calib_lightning.store.records import Record, Records

_FILE = "summaries"
_VERSION = 3  # Raise it when a metric or an interval changes, so that stored ones are not reused.
_THREADS = 8  # Each holds a record and some 100 MB of resamples.


def summary_threads() -> int:
    return min(_THREADS, distributed.threads_or(cpu_count()))


class Summaries:
    """Keyed by a record's own outputs, so a stored summary can never belong to other ones."""

    def __init__(self, records: Records, resamples: int) -> None:
        self._records, self._resamples = records, resamples
        self._stored: dict[str, dict[str, float]] = {}
        self._used: dict[str, dict[str, float]] = {}
        with suppress(UserError):  # A damaged file is written anew.
            self._stored = records.read(_FILE) or {}

    def of(self, records: Iterable[Record]) -> Iterator[tuple[Record, dict[str, float]]]:
        """In order. Outliers have no labels, and so no metrics."""
        with threadpool_limits(1):
            yield from Parallel(summary_threads(), "threading", return_as="generator")(map(delayed(self._one), records))

    def save(self) -> None:
        if self._resamples and self._used != self._stored:
            self._records.write(_FILE, self._used)

    def _one(self, record: Record) -> tuple[Record, dict[str, float]]:
        if record.condition.is_outlier:
            return record, {}
        groups = self._records.groups(record)
        key = digest(_VERSION, self._resamples, record.log_probs, record.labels, groups)
        found = self._stored.get(key) or summarise(
            Outcomes.from_logits(record.log_probs, record.labels), self._resamples, groups=groups
        )
        self._used[key] = found
        return record, found
