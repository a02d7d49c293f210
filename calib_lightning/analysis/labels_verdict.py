"""What a report on several labels concludes, as sentences and as summary.json."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import pandas as pd

from calib_lightning.analysis.advice import Advice
from calib_lightning.analysis.by_label import LabelFindings, labels_table
from calib_lightning.analysis.cuts import describe_trials
from calib_lightning.analysis.labels import percent
from calib_lightning.analysis.screen import describe_promise
from calib_lightning.analysis.verdict import json_fields
from calib_lightning.base import newest_format_of, progress, quote_names
from calib_lightning.metrics import SCREENING_METRICS
from calib_lightning.runs import Records, records_by_label

ADVICE_TITLES = {"do_not_ship": "Do not ship", "not_yet": "Not yet", "ship": "Ready"}  # The worst first.
_MOST_NAMES = 5  # In one sentence.


@dataclass(frozen=True)
class LabelsVerdict:
    """Each label's findings, results.csv, and what they come to."""

    labels: list[LabelFindings]
    results: pd.DataFrame
    confidence: float  # Of each promise.

    @classmethod
    def of(cls, records: Records, resamples: int, confidence: float) -> Self:
        by_label = progress(records_by_label(records).items(), "Scoring", unit="label")
        labels = [LabelFindings.of(name, label_records, resamples, confidence) for name, label_records in by_label]
        return cls(labels, labels_table(labels, resamples), confidence)

    @property
    def mean(self) -> pd.Series:
        """The mean's row of results.csv."""
        return self.results.iloc[-1]

    @property
    def advice(self) -> Advice:
        """The worst label's advice, with the reasons of all labels that get it."""
        worst = min((label.advice.advice for label in self.labels), key=list(ADVICE_TITLES).index)
        names_by_reason = defaultdict(list)
        for label in self.labels:
            if label.advice.advice == worst:
                names_by_reason[", and ".join(label.advice.reasons)].append(label.name)
        reasons = [
            f"for {'every label' if len(names) == len(self.labels) else quote_names(names, _MOST_NAMES)}, {reason}"
            for reason, names in names_by_reason.items()
        ]
        return Advice(worst, reasons, None)

    @property
    def sentences(self) -> list[str]:
        return [self._on_advice(), *self._on_ranking(), *self._on_cuts(), *self._on_promises()]

    def as_json(self) -> str:
        """Return the text of summary.json."""
        mean = self.mean.filter(regex=f"^({'|'.join(SCREENING_METRICS)})").dropna()
        document = {
            "made_by": "calib_lightning",
            "format": newest_format_of("summary"),
            "advice": self.advice.advice,
            "reasons": self.advice.reasons,
            "predictor": self.mean["predictor"],
            "mean": mean.astype(float).to_dict(),
            "labels": {
                label.name: {
                    "advice": label.advice.advice,
                    "reasons": label.advice.reasons,
                    "predictor": label.predictor.name,
                    "decision": json_fields(label.screen),
                    "rule": label.rule(),
                }
                for label in self.labels
            },
            "sentences": self.sentences,
        }
        return json.dumps(document, indent=1, ensure_ascii=False) + "\n"

    def _on_advice(self) -> str:
        """Give the advice with its first reason, and say which labels get each kind."""
        advice = self.advice
        sentences = [Advice(advice.advice, advice.reasons[:1], None).sentence]
        if len(advice.reasons) == 1 and len({label.advice.advice for label in self.labels}) == 1:
            return sentences[0]
        sentences.append("That is the worst label's advice.")
        for kind, title in ADVICE_TITLES.items():
            if names := [label.name for label in self.labels if label.advice.advice == kind]:
                listed = quote_names(names) if len(names) <= _MOST_NAMES else f"{len(names)} labels"
                sentences.append(f"{title}: {listed}.")
        return " ".join(sentences)

    def _on_ranking(self) -> Iterator[str]:
        """Yield the mean AUROC and its range, and name the labels that have none."""
        ranked = sorted((label for label in self.labels if label.has_both_kinds), key=lambda label: label.row["auroc"])
        if ranked:
            mean = self.mean
            has_interval = pd.notna(mean.get("auroc_low"))
            interval = f" ({mean['auroc_low']:.3f} to {mean['auroc_high']:.3f})" if has_interval else ""
            lowest, highest = (f"{label.row['auroc']:.3f} for {label.name!r}" for label in (ranked[0], ranked[-1]))
            spread = f" It runs from {lowest} to {highest}." if len(ranked) > 1 else ""
            yield f"The mean AUROC is {mean['auroc']:.3f}{interval}.{spread}"
        if left_out := [label.name for label in self.labels if not label.has_both_kinds]:
            yield (
                "An AUROC takes positive and negative test images, so there is none for "
                f"{quote_names(left_out, _MOST_NAMES)}. The mean leaves out each such label."
            )

    def _on_cuts(self) -> Iterator[str]:
        """Yield the mean rates at the cuts, and say how to get a promise if none was asked for."""
        if pd.isna(self.mean.get("auroc")):
            return
        has_own_cuts = any(label.fitted.certified.is_set for label in self.labels)
        sentence = (
            f"At {'their cuts' if has_own_cuts else 'a cut of 50%'}, the labels' mean sensitivity is "
            f"{self.mean['sensitivity']:.1%} and their mean specificity {self.mean['specificity']:.1%}."
        )
        if not self.labels[0].fitted.certified.settings.promise:
            sentence += " To promise each a sensitivity of 90%, set score.calibration=0.5 decision.sensitivity=0.9."
        yield sentence

    def _on_promises(self) -> Iterator[str]:
        """Yield how many labels have the promise, what it is worth for all at once, and which lack it."""
        first = self.labels[0].fitted
        if not first.certified.settings.promise:
            return
        promise = describe_promise(first)
        if count := sum(label.fitted.shipped.basis == "guaranteed" for label in self.labels):
            subject = "a random image of a new group" if first.is_by_group else "images"
            yield (
                f"{promise.capitalize()} is guaranteed for {count} of the {len(self.labels)} labels, with "
                f"{percent(self.confidence)} confidence, for {subject} like these. Each promise holds for its own "
                f"label, and not for all at once.{_on_all_at_once(count, self.confidence)}"
            )
        if uncut := [label for label in self.labels if label.fitted.certified.log_odds_cut is None]:
            trials = describe_trials(first.certified, first.is_by_group)
            needed = max(label.fitted.needed or 0 for label in uncut)
            names = quote_names((label.name for label in uncut), _MOST_NAMES)
            remedy = f" That takes {needed:,} held-out {trials}: raise score.calibration, or label more."
            yield f"No cut can promise {promise} for {names}.{remedy if needed else ''}"


def _on_all_at_once(promises: int, confidence: float) -> str:
    """Say how sure it is that so many promises all hold: by the union bound, 1 − promises · (1 − confidence)."""
    if promises == 1:
        return ""
    together = 1 - promises * (1 - confidence)
    if together >= 0.95 - 1e-9:
        return f" That all {promises} hold has a confidence of at least {math.floor(100 * together + 1e-9)}%."
    higher = math.ceil(1e5 * (1 - 0.05 / promises) - 1e-6) / 1e5
    return f" To be 95% sure of all {promises}, set abstention.confidence={higher:g}."
