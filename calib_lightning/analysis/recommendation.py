"""Which predictor to ship. Only validation images have a say."""

import math
from dataclasses import dataclass

import numpy as np

from calib_lightning.analysis.labels import sort_predictors
from calib_lightning.metrics import Z_95
from calib_lightning.runs import VALIDATION, PredictorInfo, Record, Records

_PRICE_OF_DOUBLING = 1.01  # Twice the forward passes must lower the NLL by this factor.


@dataclass(frozen=True)
class Recommendation:
    """The predictor to ship, a cheaper one that may do as well, and the sentence that says so."""

    predictor: PredictorInfo  # If nothing could be chosen, the first.
    is_chosen: bool
    cheapest: PredictorInfo  # The cheapest of those whose NLL is within noise of it.
    sentence: str


def recommend(records: Records) -> Recommendation:
    """Choose the predictor with the lowest expected NLL on the validation images, allowing for its forward passes."""
    predictors = sort_predictors(records.predictors())
    validation = {predictor.name: record for predictor in predictors if (record := records.find(predictor, VALIDATION))}
    if len(predictors) == 1:
        return Recommendation(predictors[0], True, predictors[0], "")
    if not validation:
        sentence = (
            f"No images were kept for choosing a predictor, so we recommend none. This is about {predictors[0].name}."
        )
        return Recommendation(predictors[0], False, predictors[0], sentence)

    candidates = [predictor for predictor in predictors if predictor.name in validation]
    nll = {predictor.name: _expected_nll(predictor, validation[predictor.name]) for predictor in candidates}
    best = min(
        candidates, key=lambda predictor: nll[predictor.name] * _PRICE_OF_DOUBLING ** math.log2(_passes(predictor))
    )
    best_record = validation[best.name]
    within_noise = [
        predictor
        for predictor in candidates
        if nll[predictor.name] - nll[best.name] <= _nll_margin(validation[predictor.name], best_record, records)
    ]
    cheapest = min(within_noise, key=lambda predictor: (_passes(predictor), predictor is not best, nll[predictor.name]))

    evidence = f"On {len(best_record.ids):,} {'out-of-fold answers' if records.about().folds else 'validation images'}"
    if cheapest is not best:
        reason = f"{evidence} it did best, but not clearly better than the cheaper {cheapest.name}{_cost(cheapest)}."
    elif len(within_noise) == len(candidates):
        reason = f"{evidence}, no other predictor was clearly better or worse."
    elif any(_passes(predictor) < _passes(best) for predictor in candidates):
        reason = f"{evidence}, it was clearly better than every cheaper predictor."
    elif best.passes:
        reason = f"{evidence}, it did best of {len(candidates)} predictors for its cost."
    else:
        reason = f"{evidence}, it did best of {len(candidates)} predictors."
    sentence = f"We recommend {best.name}{_cost(best)}. {reason}"
    return Recommendation(best, True, cheapest, sentence)


def _passes(predictor: PredictorInfo) -> int:
    """Return the forward passes that an image takes, or 1 if that is not known."""
    return predictor.passes or 1


def _cost(predictor: PredictorInfo) -> str:
    """Return the words on a predictor's cost that follow its name, if the cost is known."""
    if not predictor.passes:
        return ""
    unit = "passes" if predictor.passes > 1 else "pass"
    return f" ({predictor.passes} {unit} an image)"


def _nll_by_image(record: Record) -> np.ndarray:
    return -record.log_probs[np.arange(len(record.labels)), record.labels].astype(np.float64)


def _expected_nll(predictor: PredictorInfo, record: Record) -> float:
    """Return the NLL to expect on new images, from the validation record.

    A calibrator was fitted on these N images, so each of its parameters is charged ln N / 2N (Schwarz 1978). Akaike's
    1 / N is fair on average, but on a few dozen images it often lets a harmful temperature through.
    """
    rows, classes = record.log_probs.shape
    parameters = {"temperature": 1, "vector": 2 * classes - 1, "dirichlet": classes**2 - 1}.get(predictor.calibrator, 0)
    nll = predictor.metadata.get("validation_nll", _nll_by_image(record).mean())
    return nll + parameters * math.log(rows) / (2 * rows)


def _nll_margin(first: Record, second: Record, records: Records) -> float:
    """Return half of the 95% interval of the difference in NLL between two records of the same N images.

    With G groups, and s_g the sum of group g's centred differences, the standard error is √(G / (G − 1) Σ s_g²) / N.
    """
    gaps = _nll_by_image(first) - _nll_by_image(second)
    groups = records.groups(first)
    sums = np.bincount(np.arange(len(gaps)) if groups is None else groups, gaps - gaps.mean())
    return Z_95 * math.sqrt(np.square(sums).sum() * len(sums) / max(len(sums) - 1, 1)) / len(gaps)
