"""Several 0/1 labels: each one's calibrator, cut, metrics and advice, and their mean."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import logit

from calib_lightning.analysis.advice import Advice, advise
from calib_lightning.analysis.cuts import FittedDecision, decision_rule, fit_decisions
from calib_lightning.analysis.labels import sort_predictors
from calib_lightning.analysis.recommendation import recommend
from calib_lightning.analysis.results import screening_columns
from calib_lightning.analysis.screen import Screen
from calib_lightning.base import UserError, quote_names
from calib_lightning.metrics import SCREENING_METRICS, Outcomes, ScreenedLabel, summarise_macro_average, summarise_part
from calib_lightning.runs import (
    CLEAN,
    MEAN_LABEL,
    DecisionSettings,
    PredictorInfo,
    Record,
    Records,
    records_by_label,
)
from calib_lightning.tables import match_names

CALIBRATORS_LOG_OF_ZERO = -30.0  # A calibrator needs a finite input where a probability was rounded to zero.
_PLAIN_LOG_OF_ZERO = -2000.0  # Without one, any number will do beyond the ±1000 at which log-odds are cut off.
_TIE_MARGIN = 1e-9  # Of two answers that cost the same, the negative one is given.
_PROBABILITY_METRICS = ["accuracy", "nll", "ece", "brier"]
_FIRST_COLUMNS = ["label", "predictor", "recommended", "shift", "severity", "attack", "epsilon", "n", "positives"]


@dataclass(frozen=True)
class LabelFindings:
    """What one label's records show. All but the `results` are about its recommended predictor."""

    name: str
    results: pd.DataFrame  # Its rows of results.csv.
    predictor: PredictorInfo
    calibrator: dict[str, list]  # That predictor's state, as records/calibrators.json has it.
    fitted: FittedDecision
    screen: Screen
    advice: Advice
    test: Record
    groups: np.ndarray | None  # [N], of the test images.

    @classmethod
    def of(cls, name: str, records: Records, resamples: int, confidence: float) -> Self:
        decisions = fit_decisions(records, confidence)
        chosen = recommend(records).predictor
        rows = [
            {"label": name, "predictor": predictor.name, "recommended": predictor == chosen}
            | _measure(records, predictor, decisions[predictor.name], resamples)
            for predictor in sort_predictors(records.predictors())
        ]
        results = pd.DataFrame(rows)
        fitted = decisions[chosen.name]
        test = records.load(chosen, CLEAN)
        advice = advise(records, chosen, None, None, fitted)
        if test.labels.min() == test.labels.max():
            advice = Advice("not_yet", [f"no test image is {'negative' if test.labels[0] else 'positive'}"], None)
        calibrator = records.read("calibrators").get(chosen.name, {})
        screen = Screen.of(records, chosen, fitted, results, None)
        return cls(name, results, chosen, calibrator, fitted, screen, advice, test, records.groups(test))

    @property
    def row(self) -> pd.Series:
        """The recommended predictor's row of results.csv."""
        return self.results[self.results["recommended"]].iloc[0]

    @property
    def has_both_kinds(self) -> bool:
        """Whether the test images have positives and negatives, without which the label is left out of the mean."""
        return 0 < self.test.labels.sum() < len(self.test.labels)

    def rule(self) -> dict[str, float]:
        """Return the calibrator, prevalence and cut as a few numbers. An image with the probability p is flagged if

            a ln p − b ln(1 − p) + c ≥ log_odds_cut

        Every built-in calibrator is softmax(W z + bias) of z = (ln(1 − p), ln p), so its log-odds have this form.
        """
        weight = np.array(self.calibrator.get("weight", np.ones(2))) / self.calibrator.get("temperature", 1)
        if weight.ndim == 1:
            weight = np.diag(weight)
        decision = self.fitted.shipped
        bias = self.calibrator.get("bias", np.zeros(2)) + np.log(decision.prior_ratio or [1, 1])
        cut = logit(decision.cut(2)) + _TIE_MARGIN if decision.log_odds_cut is None else decision.log_odds_cut
        return {
            "a": float(weight[1, 1] - weight[0, 1]),
            "b": float(weight[0, 0] - weight[1, 0]),
            "c": float(bias[1] - bias[0]),
            "log_odds_cut": float(cut),
            "log_of_zero": CALIBRATORS_LOG_OF_ZERO if self.calibrator else _PLAIN_LOG_OF_ZERO,
        }


def labels_table(labels: list[LabelFindings], resamples: int) -> pd.DataFrame:
    """Return results.csv: a row for each label and predictor, and last the mean of the recommended ones."""
    table = pd.concat([*(label.results for label in labels), pd.DataFrame([_mean_row(labels, resamples)])])
    metrics = [f"{name}{end}" for name in (*SCREENING_METRICS, *_PROBABILITY_METRICS) for end in ("", "_low", "_high")]
    table = table.filter([*_FIRST_COLUMNS, "cut", "basis", *metrics, "ece_chance"])
    return table.astype({"positives": "Int64"}).reset_index(drop=True)


def decisions_by_label(settings: DecisionSettings, names: list[str]) -> dict[str, DecisionSettings]:
    """Return each label's own `decision.*`, from settings whose costs and prevalence name labels and not classes."""
    if settings.positive:
        raise UserError("decision.positive is for one label: of several, each one's positive class is 1")
    costs = _by_label(settings.costs, names, "costs")
    prevalence = _by_label(settings.prevalence, names, "prevalence")
    return {
        name: settings.model_copy(
            update={
                "positive": [name],
                "costs": {name: costs[name]} if name in costs else None,
                "prevalence": prevalence.get(name),
            }
        )
        for name in names
    }


def describe_label_decisions(records: Records, settings: DecisionSettings) -> None:
    """Store other settings for every label's decision, or for none if they do not fit one."""
    by_label = records_by_label(records)
    subjects = {
        name: replace(by_label[name].about(), decision=label_settings.model_dump(exclude_defaults=True))
        for name, label_settings in decisions_by_label(settings, list(by_label)).items()
    }
    for name, about in subjects.items():
        decision_rule(by_label[name], about)
    for name, about in subjects.items():
        by_label[name].describe(about)


def _by_label(values: dict[str, float] | list[float] | float | None, names: list[str], key: str) -> dict[str, float]:
    """Return the values of `decision.<key>`, which are by name, one for each label in order, or one for all."""
    if not values:
        return {}
    if isinstance(values, dict):
        places = match_names(list(values), names)
        if -1 in places:
            unknown = list(values)[places.index(-1)]
            raise UserError(f"decision.{key} names {unknown!r}, and the labels are {quote_names(names, 20)}")
        return {names[place]: value for place, value in zip(places, values.values(), strict=True)}
    if not isinstance(values, list):
        return dict.fromkeys(names, values)
    if len(values) != len(names):
        raise UserError(f"decision.{key} has {len(values)} values, for the labels {quote_names(names, 20)}")
    return dict(zip(names, values, strict=True))


def _measure(records: Records, predictor: PredictorInfo, fitted: FittedDecision, resamples: int) -> dict[str, Any]:
    """Return one predictor's columns of results.csv, for one label."""
    test = records.load(predictor, CLEAN)
    groups = records.groups(test)
    return {
        **vars(CLEAN),
        "n": len(test.ids),
        "positives": int(test.labels.sum()),
        "cut": fitted.shipped.cut(2),
        "basis": fitted.shipped.basis,
        **screening_columns(fitted.certified, test, resamples, groups),
        **summarise_part(Outcomes.from_logits(test.log_probs, test.labels), resamples, groups),
    }


def _mean_row(labels: list[LabelFindings], resamples: int) -> dict[str, Any]:
    """Return the row of results.csv that averages the labels with both kinds of test image."""
    ids = np.unique(np.concatenate([label.test.ids for label in labels]))

    def on_all_rows(label: LabelFindings, values: np.ndarray, elsewhere: object) -> np.ndarray:
        """Spread values for the label's own test images over those of all labels."""
        spread = np.full(len(ids), elsewhere, values.dtype)
        spread[np.searchsorted(ids, label.test.ids)] = values
        return spread

    def screened(label: LabelFindings) -> ScreenedLabel:
        decision = label.fitted.certified
        return ScreenedLabel(
            on_all_rows(label, decision.log_odds(label.test.log_probs), 0),
            on_all_rows(label, label.test.labels, -1),
            on_all_rows(label, decision.answers(label.test.log_probs) == 1, False),
            decision.prevalence,
            label.row.to_dict(),
        )

    known_groups = [on_all_rows(label, label.groups, -1) for label in labels if label.groups is not None]
    groups = np.max(known_groups, axis=0) if known_groups else None
    averaged = [label for label in labels if label.has_both_kinds]
    predictors = {label.predictor.name for label in labels}
    return {
        "label": MEAN_LABEL,
        "predictor": predictors.pop() if len(predictors) == 1 else "recommended",
        "recommended": True,
        **vars(CLEAN),
        "n": len(ids),
        **summarise_macro_average(list(map(screened, averaged)), resamples, groups),
        **{name: np.mean([label.row[name] for label in averaged]) for name in _PROBABILITY_METRICS if averaged},
    }
