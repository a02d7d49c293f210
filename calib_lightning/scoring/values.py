"""Whether a file's numbers are logits or probabilities. It is decided once, for the whole file."""

from dataclasses import replace
from typing import Literal

import numpy as np
from scipy.special import log_softmax

from calib_lightning.base import UserError, block_slices
from calib_lightning.tables import Table, ValueKind, parse_header

_ROW_TOTAL = {"probabilities": 1, "percent": 100}
# How far a probability may lie outside [0, 1], through float16 or a constant that keeps logarithms finite.
_RANGE_SLACK = 1e-3
_SET_VALUES = "set score.values=logits, probabilities or percent"  # The remedy in messages.


def read_class_log_probs(
    table: Table, columns: list[str], declared: ValueKind | Literal["auto"]
) -> tuple[np.ndarray, ValueKind]:
    """Return log-probabilities [N, K], and what the file held. K is 2 for the positive class's column alone.

    The M members of an ensemble are averaged: log p = log Σₘ exp(log pₘ) − log M.
    """
    pooled, kind = _log_probs(table, columns, declared)
    for cells in table.members[1:]:
        np.logaddexp(pooled, _log_probs(replace(table, cells=cells), columns, kind)[0], out=pooled)
    return np.subtract(pooled, np.log(len(table.members) or 1), out=pooled), kind


def read_label_log_probs(
    table: Table, columns: list[str], declared: ValueKind | Literal["auto"]
) -> tuple[list[np.ndarray], ValueKind]:
    """Return the log-probabilities [N, 2] of each of several labels, which has one column, and what the file held."""
    if declared == "auto":
        declared = _infer_kind(table, table.numbers(columns).reshape(-1, 1), parse_header(columns[0]).kind)
    return [read_class_log_probs(table, [column], declared)[0] for column in columns], declared


def read_answer_probs(
    table: Table, columns: list[str], declared: ValueKind | Literal["auto"]
) -> tuple[np.ndarray, ValueKind]:
    """Return the probabilities [N, columns] of each row's answer or top classes, and what the file held."""
    values = table.numbers(columns)
    best = values.max(axis=1, keepdims=True)
    if "logits" in (declared, parse_header(columns[0]).kind) and declared not in _ROW_TOTAL:
        raise UserError(
            "an answer's confidence must be a probability or a percentage: logits need a column for each class"
        )
    kind = _infer_kind(table, best, "probabilities") if declared == "auto" else declared
    _require_shares(table, best, kind)
    return np.clip(values / _ROW_TOTAL[kind], 0, 1), kind


def _log_probs(table: Table, columns: list[str], declared: ValueKind | Literal["auto"]) -> tuple[np.ndarray, ValueKind]:
    """Return one member's log-probabilities [N, K], and what the file held.

    It works in place, since the values may be most of the memory.
    """
    values = table.numbers(columns)
    kind = _infer_kind(table, values, parse_header(columns[0]).kind) if declared == "auto" else declared
    if kind == "logits":
        # One column is the positive class's logit z, and softmax(0, z) = (1 − σ(z), σ(z)).
        logits = np.pad(values, ((0, 0), (1, 0))) if len(columns) == 1 else values
        if len(bad_rows := np.flatnonzero(logits.max(axis=1) == -np.inf)):
            raise UserError(f"{table.row(bad_rows[0])} gives every class a logit of −∞")
        for rows in block_slices(*logits.shape):
            logits[rows] = log_softmax(logits[rows], axis=1)
        return logits, kind

    _require_shares(table, values, kind)
    values /= _ROW_TOTAL[kind]
    probs = np.clip(values, 0, 1, out=values)
    if len(columns) == 1:
        probs = np.hstack([1 - probs, probs])
    probs /= probs.sum(axis=1, keepdims=True)
    with np.errstate(divide="ignore"):
        return np.log(probs, out=probs), kind


def _require_shares(table: Table, values: np.ndarray, kind: ValueKind) -> None:
    """Refuse the first row of `values` [N, K] that cannot be of this `kind`: probabilities or percent."""
    bad_rows = np.flatnonzero(~_are_shares(values, _ROW_TOTAL[kind]))
    if not len(bad_rows):
        return
    row = values[bad_rows[0]]
    content = f"values from {row.min():g} to {row.max():g} that sum to {row.sum():g}" if len(row) > 1 else f"{row[0]:g}"
    raise UserError(f"{table.row(bad_rows[0])} has {content}, which cannot be {kind}: mend it, or {_SET_VALUES}")


def _are_shares(values: np.ndarray, total: float) -> np.ndarray:
    """Tell for each row whether it could be shares of the `total`, rounded as this file's numbers seem to be."""
    in_range = (values.min(axis=1) >= -_RANGE_SLACK) & (values.max(axis=1) <= total * (1 + _RANGE_SLACK))
    if values.shape[1] == 1:
        return in_range
    step = _rounding_step(values[:100] / total)
    # Each value may be off by half a step, and bfloat16 is off by up to a hundredth in all.
    tolerance = np.clip(values.shape[1] * step / 2, 0.01, 0.25) + 1e-9
    return in_range & (abs(values.sum(axis=1) / total - 1) <= tolerance)


def _rounding_step(values: np.ndarray) -> float:
    """Return the step that the values were rounded to, such as 0.01, or 0 if they have more than six decimals."""
    for decimals in range(1, 7):
        if np.allclose(values, values.round(decimals), rtol=0, atol=1e-7):
            return 10.0**-decimals
    return 0


def _infer_kind(table: Table, values: np.ndarray, named_as: ValueKind | None) -> ValueKind:
    """Decide whether `values` [N, K] are logits, probabilities or percent. `named_as` is what their headers say.

    Most rows decide. The others are later named as faults, and do not change how the file is read.
    """
    is_one_column = values.shape[1] == 1
    share_like_probabilities = _are_shares(values, 1).mean()
    if named_as == "logits":
        if share_like_probabilities == 1 and not is_one_column:
            raise UserError(f"the columns of {table.path} are named as logits, but each row sums to 1: {_SET_VALUES}")
        return "logits"
    if share_like_probabilities > (0.9 if is_one_column and not named_as else 0.5):
        return "probabilities"
    if _are_shares(values, 100).mean() > 0.5 and (named_as or not is_one_column):
        return "percent"
    if named_as and (is_one_column or values.max() > 0):  # Else they are log-probabilities.
        return named_as
    if values.min() >= 0 and (is_one_column or values.max() <= 1):
        raise UserError(f"the values of {table.path} may or may not be logits, as none is negative: {_SET_VALUES}")
    return "logits"
