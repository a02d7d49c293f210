"""Which predictor to ship. Only validation images have a say."""

import math
from dataclasses import dataclass

import numpy as np

from calib_lightning.analysis.labels import in_order
from calib_lightning.metrics import Z_95
from calib_lightning.runs import VALIDATION, PredictorInfo, Record, Records

_PRICE_OF_DOUBLING = 1.01  # Twice the forward passes must lower the NLL by this factor.


@dataclass(frozen=True)
class Recommendation:
    predictor: PredictorInfo  # If nothing could be chosen, the first.
    is_chosen: bool
    cheapest: PredictorInfo  # Of those within noise of it.
    sentence: str


def recommend(records: Records) -> Recommendation:
    predictors = in_order(records.predictors())
    found = {each.name: record for each in predictors if (record := records.find(each, VALIDATION))}
    if len(predictors) == 1:
        return Recommendation(predictors[0], True, predictors[0], "")
    if not found:
        sentence = (
            f"No images were kept for choosing a predictor, so we recommend none. This is about {predictors[0].name}."
        )
        return Recommendation(predictors[0], False, predictors[0], sentence)

    candidates = [each for each in predictors if each.name in found]
    nll = {each.name: _expected_nll(each, found[each.name]) for each in candidates}
    best = min(candidates, key=lambda each: nll[each.name] * _PRICE_OF_DOUBLING ** math.log2(_passes(each)))
    own = found[best.name]
    alike = [each for each in candidates if nll[each.name] - nll[best.name] <= _noise(found[each.name], own, records)]
    cheapest = min(alike, key=lambda each: (_passes(each), each is not best, nll[each.name]))

    sentence = f"We recommend {best.name}{_cost(best)}: of {len(candidates)} predictors, it has the best expected NLL"
    sentence += f"{' for its cost' * bool(best.passes)}, by {len(own.ids):,} validation images."
    if cheapest is not best:
        sentence += f" The cheapest within noise of it is {cheapest.name}{_cost(cheapest)}."
    elif len(alike) == len(candidates):
        sentence += " Those are too few images to tell it from the others."
    elif any(_passes(each) < _passes(best) for each in candidates):
        sentence += " None that is cheaper is within noise of it."
    return Recommendation(best, True, cheapest, sentence)


def _passes(predictor: PredictorInfo) -> int:
    return predictor.passes or 1


def _cost(predictor: PredictorInfo) -> str:
    return f" ({predictor.passes} pass{'es' * (predictor.passes > 1)} an image)" if predictor.passes else ""


def _losses(record: Record) -> np.ndarray:
    return -record.log_probs[np.arange(len(record.labels)), record.labels].astype(np.float64)


def _expected_nll(predictor: PredictorInfo, record: Record) -> float:
    """A calibrator was fitted on these images, so each of its parameters is charged ln N / 2N (Schwarz 1978).

    Akaike's 1 / N is fair on average, but on a few dozen images it often lets a harmful temperature through.
    """
    rows, classes = record.log_probs.shape
    parameters = {"temperature": 1, "vector": 2 * classes - 1, "dirichlet": classes**2 - 1}.get(predictor.calibrator, 0)
    return predictor.metadata.get("validation_nll", _losses(record).mean()) + parameters * math.log(rows) / (2 * rows)


def _noise(first: Record, second: Record, records: Records) -> float:
    """Half of the 95% interval of the difference in NLL."""
    gaps, groups = _losses(first) - _losses(second), records.groups(first)
    sums = np.bincount(np.arange(len(gaps)) if groups is None else groups, gaps - gaps.mean())
    return Z_95 * math.sqrt(np.square(sums).sum() * len(sums) / max(len(sums) - 1, 1)) / len(gaps)
