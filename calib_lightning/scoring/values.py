"""Whether a file's numbers are logits or probabilities. It is decided once, for the whole file."""

import numpy as np
from scipy.special import log_softmax

from calib_lightning.base.errors import UserError
from calib_lightning.scoring.columns import Kind, Values
from calib_lightning.scoring.table import Table

_WHOLE = {"probabilities": 1, "percent": 100}
_FLOAT_NOISE = 1e-6
_ASK = "set score.values=logits, probabilities or percent"


def read_values(table: Table, found: Values, declared: Kind | None) -> tuple[np.ndarray, Kind]:
    """Log-probabilities [N, K], and what the file held. K is 2 for a positive class's column, and 1 for an answer's."""
    values = table.numbers(found.columns)
    kind = declared or _decide(table, values, found.named_as)
    is_binary = values.shape[1] == 1 and not found.predicted
    if kind == "logits":
        if found.predicted:
            raise UserError("score.values=logits: a confidence is a probability, or a percentage")
        logits = np.pad(values, ((0, 0), (1, 0))) if is_binary else values
        if len(bad := np.flatnonzero(logits.max(axis=1) == -np.inf)):
            raise UserError(f"{table.row(bad[0])} gives every class a logit of −∞")
        return log_softmax(logits, axis=1), kind

    if len(bad := np.flatnonzero(~_are_shares(values, _WHOLE[kind]))):
        row = values[bad[0]]
        what = (
            f"values from {row.min():g} to {row.max():g} that sum to {row.sum():g}" if len(row) > 1 else f"{row[0]:g}"
        )
        raise UserError(f"{table.row(bad[0])} has {what}, which cannot be {kind}: mend it, or {_ASK}")
    probs = np.clip(values / _WHOLE[kind], 0, 1)
    probs = np.hstack([1 - probs, probs]) if is_binary else probs
    with np.errstate(divide="ignore"):
        return np.log(probs if found.predicted else probs / probs.sum(axis=1, keepdims=True)), kind


def _are_shares(values: np.ndarray, whole: float) -> np.ndarray:
    """For each row, whether it could be probabilities that were rounded as this file's seem to be."""
    inside = (values.min(axis=1) >= -_FLOAT_NOISE) & (values.max(axis=1) <= whole * (1 + _FLOAT_NOISE))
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
