"""The user's own metrics. They are computed where their code is at hand, and stored beside the records.

A report runs no code of the user's, so the values on the resamples that comparisons share are stored too.
"""

import base64
import inspect
import io
import pickle
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from calib_lightning.analysis.same_images import ImageWeights, SameImages
from calib_lightning.base import digest
from calib_lightning.contracts import Metric
from calib_lightning.metrics import bootstrap
from calib_lightning.runs import Record, Records

_CUSTOM_METRICS_FILE = "custom_metrics"


def measure_custom_metrics(
    records: Records, to_measure: Iterable[Record], metrics: Mapping[str, Metric], resamples: int
) -> None:
    """Compute and store the user's `metrics` for each record in `to_measure`, with bootstrap intervals.

    What is stored for the same outputs, resamples and code is not computed again. All other stored values stay.
    """
    if not metrics:
        return
    stored: dict[str, Any] = {"names": [], "values": {}, "resampled": {}}
    stored |= records.read(_CUSTOM_METRICS_FILE) or {}
    has_changed = not set(metrics) <= set(stored["names"])
    codes = {name: _code_digest(metric) for name, metric in metrics.items()}
    images = SameImages([records])
    image_weights = ImageWeights(resamples)
    for record in to_measure:
        groups = records.groups(record)
        keys = images.keys(records, record)
        outputs = _outputs_digest(record)
        summary = stored["values"].setdefault(outputs, {})
        resampled = stored["resampled"].setdefault(outputs, {})
        for name, metric in metrics.items():
            made_from = codes[name] and digest(codes[name], resamples, keys, groups)
            if made_from and resampled.get(name, {}).get("made_from") == made_from:
                continue
            weights = image_weights.of(keys, groups)
            for bound in ("low", "high"):
                summary.pop(f"{name}_{bound}", None)
            summary |= _summarise(name, metric, record, groups, resamples)
            values = _measure(metric, record, weights.T[1:]).astype("<f8")
            resampled[name] = {
                "made_from": made_from,
                "weights": _weights_digest(weights),
                "values": base64.b64encode(values.tobytes()).decode(),
            }
            has_changed = True
    if has_changed:
        records.write(_CUSTOM_METRICS_FILE, stored | {"names": list(dict.fromkeys([*stored["names"], *metrics]))})


def custom_metric_names(records: Records) -> list[str]:
    """Return the names of the user's metrics that `measure_custom_metrics` stored."""
    return (records.read(_CUSTOM_METRICS_FILE) or {}).get("names", [])


class CustomValues:
    """The values of the user's metrics that `measure_custom_metrics` stored, by record."""

    def __init__(self, records: Records) -> None:
        stored = records.read(_CUSTOM_METRICS_FILE) or {}
        self._names = stored.get("names", [])
        self._values = stored.get("values", {})
        self._resampled = stored.get("resampled", {})

    def of(self, record: Record) -> dict[str, float]:
        """Return each metric with its interval. One that was not measured on this record is NaN."""
        if not self._names:
            return {}
        return dict.fromkeys(self._names, np.nan) | self._values.get(_outputs_digest(record), {})

    def resampled(self, record: Record, weights: np.ndarray) -> dict[str, np.ndarray]:
        """Return each metric's values [1 + B] under these `weights` [N, 1 + B], or NaN where they are not stored."""
        if not self._names:
            return {}
        outputs = _outputs_digest(record)
        values = {}
        for name in self._names:
            values[name] = np.full(weights.shape[1], np.nan)
            values[name][0] = self._values.get(outputs, {}).get(name, np.nan)
            entry = self._resampled.get(outputs, {}).get(name)
            if entry and entry["weights"] == _weights_digest(weights):
                stored = np.frombuffer(base64.b64decode(entry["values"]), "<f8")[: weights.shape[1] - 1]
                values[name][1 : 1 + len(stored)] = stored
        return values


def _measure(metric: Metric, record: Record, counts: np.ndarray) -> np.ndarray:
    """Return the metric [B] on the resamples `counts` [B, N]. It is called once for each."""
    probs = np.exp(record.log_probs, dtype=np.float64)
    samples = (np.arange(len(probs)).repeat(repeats.astype(int)) for repeats in counts)
    return np.array([metric(probs[sample], record.labels[sample]) for sample in samples], np.float64)


def _summarise(
    name: str, metric: Metric, record: Record, groups: np.ndarray | None, resamples: int
) -> dict[str, float]:
    """Return the metric with its interval, from the resamples that the built-in columns of results.csv have."""
    return bootstrap(
        lambda counts: {name: _measure(metric, record, counts)}, [len(record.labels)], resamples, groups=groups
    )


def _outputs_digest(record: Record) -> str:
    return digest(record.log_probs, record.labels)


def _weights_digest(weights: np.ndarray) -> str:
    """Return a digest of the first resamples, which tells weights apart however many more resamples they have."""
    return digest(weights[:, 1:3])


class _CodePickler(pickle.Pickler):
    """A pickler that writes a function or a class as the text of its file, with the values that it has captured."""

    def persistent_id(self, obj: Any) -> object:
        if isinstance(obj, ModuleType):
            return obj.__name__
        if isinstance(obj, FunctionType):
            captured = [cell.cell_contents for cell in obj.__closure__ or ()]
            place = [obj.__qualname__, obj.__code__.co_firstlineno, obj.__code__.co_code, obj.__code__.co_names]
            constants = [constant for constant in obj.__code__.co_consts if not inspect.iscode(constant)]
            return [_file_digest(obj), *place, constants, obj.__defaults__, obj.__kwdefaults__, captured]
        if isinstance(obj, type):
            with suppress(TypeError):  # A built-in class has no file.
                return [_file_digest(obj), obj.__qualname__]
        return None


def _file_digest(definition: FunctionType | type) -> str:
    return digest(Path(inspect.getfile(definition)).read_bytes())


def _code_digest(metric: Metric) -> str | None:
    """Return a digest of a metric's file and arguments, or None if they cannot be read. Imports are not followed."""
    file = io.BytesIO()
    try:
        _CodePickler(file).dump(metric)
    except (OSError, TypeError, ValueError, AttributeError, RuntimeError, pickle.PicklingError):
        return None
    return digest(file.getvalue())
