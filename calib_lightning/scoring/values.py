"""Whether a file's numbers are logits or probabilities. It is decided once, for the whole file."""

from dataclasses import replace
from typing import Literal

import numpy as np
from scipy.special import log_softmax

from calib_lightning.base import UserError, blocks
from calib_lightning.tables import Kind, Table, parse

_WHOLE = {"probabilities": 1, "percent": 100}
_NOISE = 1e-3  # Beyond [0, 1]. It comes from float16, or from a constant that was added to keep logarithms finite.
_ASK = "set score.values=logits, probabilities or percent"


def of_classes(table: Table, columns: list[str], declared: Kind | Literal["auto"]) -> tuple[np.ndarray, Kind]:
    """Log-probabilities [N, K], and what the file held. K is 2 for the positive class's column alone."""
    pooled, kind = _log_probs(table, columns, declared)
    for cells in table.members[1:]:
        np.logaddexp(pooled, _log_probs(replace(table, cells=cells), columns, kind)[0], out=pooled)
    return np.subtract(pooled, np.log(len(table.members) or 1), out=pooled), kind


def of_answers(table: Table, columns: list[str], declared: Kind | Literal["auto"]) -> tuple[np.ndarray, Kind]:
    """The probabilities [N, columns] of a few classes, and what the file held."""
    values = table.numbers(columns)
    best = values.max(axis=1, keepdims=True)
    if "logits" in (declared, parse(columns[0]).kind) and declared not in _WHOLE:
        raise UserError(
            "an answer's confidence must be a probability or a percentage: logits need a column for each class"
        )
    kind = _decide(table, best, "probabilities") if declared == "auto" else declared
    _require_shares(table, best, kind)
    return np.clip(values / _WHOLE[kind], 0, 1), kind


def _log_probs(table: Table, columns: list[str], declared: Kind | Literal["auto"]) -> tuple[np.ndarray, Kind]:
    """It works in place, since the values may be most of the memory."""
    values = table.numbers(columns)
    kind = _decide(table, values, parse(columns[0]).kind) if declared == "auto" else declared
    if kind == "logits":
        logits = np.pad(values, ((0, 0), (1, 0))) if len(columns) == 1 else values
        if len(bad := np.flatnonzero(logits.max(axis=1) == -np.inf)):
            raise UserError(f"{table.row(bad[0])} gives every class a logit of −∞")
        for rows in blocks(*logits.shape):
            logits[rows] = log_softmax(logits[rows], axis=1)
        return logits, kind

    _require_shares(table, values, kind)
    values /= _WHOLE[kind]
    probs = np.clip(values, 0, 1, out=values)
    probs = np.hstack([1 - probs, probs]) if len(columns) == 1 else probs
    probs /= probs.sum(axis=1, keepdims=True)
    with np.errstate(divide="ignore"):
        return np.log(probs, out=probs), kind


def _require_shares(table: Table, values: np.ndarray, kind: Kind) -> None:
    if len(bad := np.flatnonzero(~_are_shares(values, _WHOLE[kind]))):
        row = values[bad[0]]
        what = (
            f"values from {row.min():g} to {row.max():g} that sum to {row.sum():g}" if row[1:].size else f"{row[0]:g}"
        )
        raise UserError(f"{table.row(bad[0])} has {what}, which cannot be {kind}: mend it, or {_ASK}")


def _are_shares(values: np.ndarray, whole: float) -> np.ndarray:
    """For each row, whether it could be probabilities that were rounded as this file's seem to be."""
    inside = (values.min(axis=1) >= -_NOISE) & (values.max(axis=1) <= whole * (1 + _NOISE))
    if values.shape[1] == 1:
        return inside
    first = values[:100] / whole
    step = next((10.0**-places for places in range(1, 7) if np.allclose(first, first.round(places), 0, 1e-7)), 0)
    # Each value may be off by half a step, and bfloat16 is off by up to a hundredth in all.
    return inside & (abs(values.sum(axis=1) / whole - 1) <= np.clip(values.shape[1] * step / 2, 0.01, 0.25) + 1e-9)


def _decide(table: Table, values: np.ndarray, named_as: Kind | None) -> Kind:
    """Where most rows agree, the others are then named as faults. They do not change how the file is read."""
    alone, probabilities = values.shape[1] == 1, _are_shares(values, 1).mean()
    if named_as == "logits":
        if probabilities == 1 and not alone:
            raise UserError(f"the columns of {table.path} are named as logits, but each row sums to 1: {_ASK}")
        return "logits"
    if probabilities > (0.9 if alone and not named_as else 0.5):
        return "probabilities"
    if _are_shares(values, 100).mean() > 0.5 and (named_as or not alone):
        return "percent"
    if named_as and (alone or values.max() > 0):  # Else they are log-probabilities.
        return named_as
    if values.min() >= 0 and (alone or values.max() <= 1):
        raise UserError(f"the values of {table.path} may or may not be logits, as none is negative: {_ASK}")
    return "logits"
