"""What a decision does on the test images: its columns of results.csv, and its part of the verdict."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from calib_lightning.analysis.cuts import FittedDecision, describe_trials
from calib_lightning.analysis.held_out import PRETRAINED_ON_HOLDOUT
from calib_lightning.analysis.labels import condition_in_a_sentence, percent
from calib_lightning.analysis.results import condition_of_row
from calib_lightning.base import quote_names
from calib_lightning.runs import CLEAN, PredictorInfo, Record, Records

_PER = 1000  # The images that the counts are given for.
SUGGEST_FOLDS = "Cross-validation would use every label: type the command again with data.folds=5 and another out=."


@dataclass(frozen=True)
class ExpectedCounts:
    """What a decision with these rates does with 1,000 images."""

    prevalence: float
    sensitivity: float
    specificity: float

    @property
    def flagged(self) -> float:
        return _PER * (self.prevalence * self.sensitivity + (1 - self.prevalence) * (1 - self.specificity))

    @property
    def missed(self) -> float:
        return _PER * self.prevalence * (1 - self.sensitivity)

    def describe(self, prevalence_name: str, promised_sensitivity: float | None = None) -> str:
        """Say how many are positive, flagged and missed, and how many misses a promise would allow."""
        positives = _PER * self.prevalence
        sentences = (
            f"At {prevalence_name}, {_count(positives)} of {_PER:,} images are positive. It flags about "
            f"{_count(self.flagged)} of the {_PER:,}, and misses {_count(self.missed)}."
        )
        if promised_sensitivity:
            sentences += f" Its promise allows it to miss {_count(positives * (1 - promised_sensitivity))}."
        return sentences


@dataclass(frozen=True)
class Screen:
    """The recommended predictor's decision, as summary.json has it. The rates are those on the clean test images."""

    positive: str | list[str] | None
    cut: float | None
    basis: str
    promise: dict[str, float] | None  # The rate and the confidence, if the cut has a basis for them.
    sentences: list[str]
    auroc: float | None = None
    sensitivity: float | None = None
    specificity: float | None = None
    prevalence: float | None = None
    flagged_per_1000: float | None = None
    missed_per_1000: float | None = None

    @classmethod
    def of(
        cls,
        records: Records,
        predictor: PredictorInfo,
        fitted: FittedDecision,
        results: pd.DataFrame,
        slices: pd.DataFrame | None,
    ) -> Self:
        """Describe a predictor's decision, from the rows of results.csv and slices.csv."""
        about = records.about()
        decision = fitted.shipped
        test = records.load(predictor, CLEAN)
        if not decision.positive:
            return cls(None, None, decision.basis, None, [_on_costs_alone(fitted, test)])
        names = [about.classes[label] for label in decision.positive]
        positive = quote_names(names, 3)
        cut = decision.cut(len(about.classes))
        rows = results[results["predictor"] == predictor.name]
        clean = rows.iloc[0]
        prevalence = decision.prevalence or float(decision.is_positive(test.labels).mean())
        counts = ExpectedCounts(prevalence, float(clean["sensitivity"]), float(clean["specificity"]))
        if np.isnan(clean["auroc"]):
            sentences = [f"It takes test images of {positive} and of the others to tell how well it finds {positive}."]
        elif not decision.is_set:
            sentences = [
                f"It finds {_rate(clean, 'sensitivity')} of {positive} and passes {_rate(clean, 'specificity')} of the "
                f"others, with an AUROC of {_auroc(clean)}. decision.sensitivity= trades one for the other."
            ]
        else:
            rule = f"It answers {positive} where that has the least expected cost."
            if cut is not None:
                rule = f"It flags an image as {positive} when that has a probability of {percent(cut, 3)} or more."
            source = "your" if decision.prevalence else "the test images'"
            sentences = [
                f"{rule} It then finds {_rate(clean, 'sensitivity')} of them and passes "
                f"{_rate(clean, 'specificity')} of the others. Its AUROC is {_auroc(clean)}.",
                counts.describe(f"{source} prevalence"),
                *_on_promise(fitted, records),
                *_on_weak_spots(rows, None if slices is None else slices[slices["predictor"] == predictor.name]),
            ]
        promise = None
        if decision.settings.promise and decision.confidence and decision.basis != "none":
            promise = dict([decision.settings.promise], confidence=decision.confidence)
        return cls(
            names[0] if len(names) == 1 else names,
            cut,
            decision.basis,
            promise,
            sentences,
            auroc=float(clean["auroc"]),
            sensitivity=float(clean["sensitivity"]),
            specificity=float(clean["specificity"]),
            prevalence=prevalence,
            flagged_per_1000=counts.flagged,
            missed_per_1000=counts.missed,
        )


def describe_promise(fitted: FittedDecision) -> str:
    """Return the promise that was asked of a cut, as in "a sensitivity of 95%"."""
    assert fitted.certified.settings.promise is not None
    rate, level = fitted.certified.settings.promise
    return f"a {rate} of {percent(level)}"


def describe_missing_cut(fitted: FittedDecision) -> str:
    """Say why the held-out images give no cut."""
    trials = describe_trials(fitted.certified, fitted.is_by_group)
    sentence = f"No cut can promise {describe_promise(fitted)} from {fitted.held_out:,} held-out {trials}"
    if fitted.needed:
        return f"{sentence}: that takes {'about ' if fitted.certified.settings.precision else ''}{fitted.needed:,}."
    return f"{sentence}, since even its surest flags are wrong too often." if fitted.held_out else f"{sentence}."


def _on_promise(fitted: FittedDecision, records: Records) -> Iterator[str]:
    """Yield a sentence on what the cut promises, or on why it does not, if a promise was asked for."""
    decision = fitted.certified
    about = records.about()
    if decision.settings.promise is None:
        return
    promise = describe_promise(fitted)
    if about.was_pretrained_on_holdout:
        yield PRETRAINED_ON_HOLDOUT
    elif decision.confidence is None:
        remedy = f" {SUGGEST_FOLDS}" if about.could_cross_validate and (fitted.needed or not fitted.held_out) else ""
        yield describe_missing_cut(fitted) + remedy
    elif fitted.is_refuted:
        yield (
            f"The cut was set for {promise}, but the test images refute that, so the promise is withdrawn. Look for a "
            "way in which they differ from the other images."
        )
    elif decision.basis == "cross_validated":
        in_sample = " The same answers chose the cut and gave its figures." if about.tests_out_of_fold else ""
        yield (
            f"{promise.capitalize()} is cross-validated, at {percent(decision.confidence)} confidence, on "
            f"{fitted.held_out:,} {describe_trials(decision, fitted.is_by_group)}. That is no proof, since the bundle "
            f"is the mean of the folds' models, and not the one that answered each image.{in_sample}"
        )
    else:
        subject = "a random image of a new group" if fitted.is_by_group else "images"
        confidence = percent(decision.confidence)
        yield f"{promise.capitalize()} is guaranteed, with {confidence} confidence, for {subject} like these."


def _on_weak_spots(results: pd.DataFrame, slices: pd.DataFrame | None) -> Iterator[str]:
    """Yield a sentence for each rate whose interval lies below the clean one somewhere: the worst of each kind."""
    clean = results.iloc[0]
    places = [
        ("on " if row.source == "test_set" else "under ") + condition_in_a_sentence(condition_of_row(row))
        for row in results.itertuples()
    ]
    kinds = np.select([results["attack"] != "none", results["source"] == "test_set"], ["attack", "test set"], "shift")
    rows = results.assign(place=places, kind=kinds)
    if slices is not None:
        where = np.where(slices["shift"] == "clean", "", " of " + slices["shift"])
        slice_places = "on " + slices["column"] + " " + slices["value"].astype(str) + where
        rows = pd.concat([rows, slices.assign(place=slice_places, kind="slice")])
    for rate in ("sensitivity", "specificity"):
        worst = rows[rows[f"{rate}_high"] < clean[f"{rate}_low"]].sort_values(rate).drop_duplicates("kind")
        if len(worst):
            falls = (f"{value:.0%} {place}" for value, place in zip(worst[rate], worst["place"], strict=True))
            yield f"Its {rate} falls to {', and to '.join(falls)}."


def _on_costs_alone(fitted: FittedDecision, test: Record) -> str:
    """Say what a decision with no positive class does."""
    answers = fitted.shipped.answers(test.log_probs)
    return (
        f"It answers with the class of least expected cost. That changes "
        f"{np.mean(answers != test.log_probs.argmax(axis=1)):.1%} of its answers, and makes "
        f"{np.mean(answers == test.labels):.1%} right. per_class.csv has each class's recall."
    )


def _rate(row: pd.Series, name: str) -> str:
    return f"{row[name]:.1%} ({row[f'{name}_low']:.1%} to {row[f'{name}_high']:.1%})"


def _auroc(row: pd.Series) -> str:
    interval = f" ({row['auroc_low']:.3f} to {row['auroc_high']:.3f})" if "auroc_low" in row else ""
    return f"{row['auroc']:.3f}{interval}"


def _count(images: float) -> str:
    """Format an expected number of images, with a decimal where it is small."""
    return f"{images:,.0f}" if images >= 10 else f"{round(images, 1):g}"
