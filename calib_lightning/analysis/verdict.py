"""What a report concludes, as sentences and as summary.json."""

import json
import math
from dataclasses import asdict, dataclass
from typing import Any, Literal, Self

import numpy as np

from calib_lightning.analysis.advice import Advice, advise, outdated_run_warnings
from calib_lightning.analysis.findings import Findings
from calib_lightning.analysis.guarantees import AbstentionSettings
from calib_lightning.analysis.next_step import suggest_next_step
from calib_lightning.analysis.operating_point import OperatingPoint, choose_operating_point
from calib_lightning.analysis.recommendation import Recommendation
from calib_lightning.analysis.results import clean_rows
from calib_lightning.analysis.screen import Screen
from calib_lightning.analysis.weak_spots import Spot, find_weak_spots, spot_from_row, weak_spot_sentences
from calib_lightning.base import newest_format_of
from calib_lightning.metrics import CALIBRATION_TEST_LEVEL, clopper_pearson, independent_rows, run_consistency_test
from calib_lightning.runs import CLEAN, Record, RunFolder

_CLOSE_ENOUGH = 0.03  # To be called calibrated, the whole 95% interval of the accuracy must be so near the confidence.
_Finding = Literal["overconfident", "underconfident", "miscalibrated", "calibrated", "too few images"]


@dataclass(frozen=True)
class CalibrationTest:
    """Whether a predictor's confidence differs from its accuracy by more than chance, and which way."""

    finding: _Finding
    n: int
    gap: float  # Mean confidence minus accuracy.
    chance: float  # The gap that a calibrated model stays within.
    p_value: float
    sentence: str

    @classmethod
    def of(cls, record: Record, groups: np.ndarray | None = None) -> Self:
        """Test the calibration of a record's answers. If its images have `groups` [N], one of each counts."""
        rows = independent_rows(len(record.ids), groups)
        confidence = np.exp(record.log_probs.max(axis=1)[rows], dtype=np.float64)
        correct = record.correct[rows]
        test = run_consistency_test(confidence, correct)
        widest_gap = np.abs(confidence.mean() - np.array(clopper_pearson(correct.sum(), len(rows)))).max()
        finding: _Finding = "calibrated" if widest_gap <= _CLOSE_ENOUGH else "too few images"
        if test.p_value <= CALIBRATION_TEST_LEVEL:
            one_way: _Finding = "overconfident" if test.gap > 0 else "underconfident"
            finding = one_way if round(abs(test.gap), 12) > test.chance else "miscalibrated"
        opening = {
            "miscalibrated": "It is miscalibrated at some levels of confidence, though on average",
            "calibrated": "We find no sign that it is over- or underconfident:",
            "too few images": "There are too few images to tell whether it is over- or underconfident:",
        }.get(finding, f"It is {finding}:")
        if groups is not None:
            opening += " on one image of each group,"
        gap = f"{100 * abs(test.gap):.1f} points {'above' if test.gap > 0 else 'below'}"
        doubt = f"where chance gives up to {100 * test.chance:.1f}"
        if finding == "too few images":
            doubt = f"and the true gap could be {100 * widest_gap:.1f}"
        sentence = f"{opening} its confidence is {gap} its accuracy, {doubt}."
        return cls(finding, len(rows), test.gap, test.chance, test.p_value, sentence)


@dataclass(frozen=True)
class Verdict:
    """What a report concludes about the recommended predictor."""

    advice: Advice
    recommendation: Recommendation
    clean: Spot
    calibration: CalibrationTest
    abstention: OperatingPoint
    screen: Screen | None
    has_decision: bool  # Whether its answers may be other than the most probable class.
    is_out_of_fold: bool  # Whether the test images' answers are.
    worst: dict[str, Spot]
    has_met_autoattack: bool
    outdated: list[str]
    next_step: tuple[str, str] | None  # What it is for, and the command.

    @classmethod
    def of(cls, run: RunFolder, findings: Findings, settings: AbstentionSettings) -> Self:
        records = run.records
        predictor = findings.recommendation.predictor
        guarantee = findings.guarantees.get(predictor.name)
        fitted = findings.decisions.get(predictor.name)
        decision = fitted.shipped if fitted else None
        point = choose_operating_point(records, predictor, guarantee, settings, decision)
        clean = records.load(predictor, CLEAN)
        advice = advise(records, predictor, guarantee, settings, fitted)
        return cls(
            advice,
            findings.recommendation,
            spot_from_row("clean test images", clean_rows(findings.results).loc[predictor.name]),
            CalibrationTest.of(clean, records.groups(clean)),
            point,
            Screen.of(records, predictor, fitted, findings.results, findings.breakdown.slices) if fitted else None,
            bool(decision and decision.is_set),
            records.about().tests_out_of_fold,
            find_weak_spots(records, findings.results, findings.breakdown, predictor),
            bool((findings.results["attack"] == "autoattack").any()),
            list(outdated_run_warnings(run, predictor)),
            suggest_next_step(run, findings, point, advice),
        )

    @property
    def sentences(self) -> list[str]:
        """The advice, and then the findings."""
        return [self.advice.sentence, *self.findings]

    @property
    def findings(self) -> list[str]:
        """Sentences on each subject: old faults, the choice, accuracy, decision, deferring, weak spots."""
        clean = self.clean
        subject = "It" if self.recommendation.sentence else "The model"
        if self.has_decision:
            subject = f"By its most probable class, {subject.lower()}"
        images = "images right out of fold" if self.is_out_of_fold else "test images right"
        accuracy = (
            f"{subject} gets {clean.accuracy:.1%} of {clean.n:,} {images} "
            f"({clean.accuracy_low:.1%} to {clean.accuracy_high:.1%})."
        )
        choice = self.recommendation.sentence
        if self.advice.advice == "do_not_ship":
            choice = choice.replace("We recommend", "The best predictor is", 1)
        weak_spots = " ".join(weak_spot_sentences(self.worst, self.has_met_autoattack))
        on_accuracy = f"{accuracy} {self.calibration.sentence}"
        on_decision = self.screen.sentences if self.screen else []
        if self.has_decision and self.screen and self.screen.positive:  # The decision's own rates matter most.
            parts = [*self.outdated, choice, *on_decision, self.abstention.sentence, on_accuracy]
        else:
            parts = [*self.outdated, choice, on_accuracy, *on_decision, self.abstention.sentence, weak_spots]
        return [part for part in parts if part]

    def as_json(self) -> str:
        """Return the text of summary.json."""
        chosen = self.recommendation
        constant = self.advice.constant
        document = {
            "made_by": "calib_lightning",
            "format": newest_format_of("summary"),
            "advice": self.advice.advice,
            "reasons": self.advice.reasons,
            "constant": constant and {key: json_fields(constant)[key] for key in ("accuracy", "nll")},
            "recommended": chosen.predictor.name if chosen.is_chosen else None,
            "cheapest_within_noise": chosen.cheapest.name if chosen.is_chosen else None,
            "predictor": chosen.predictor.name,
            "clean": json_fields(self.clean),
            "calibration": json_fields(self.calibration),
            "abstention": json_fields(self.abstention),
            "decision": self.screen and json_fields(self.screen),
            "worst": {kind.replace(" ", "_"): json_fields(weak_spot) for kind, weak_spot in self.worst.items()},
            "sentences": self.sentences,
            "next_command": self.next_step and self.next_step[1],
        }
        return json.dumps(document, indent=1, ensure_ascii=False) + "\n"


def json_fields(part: Any) -> dict[str, Any]:
    """Return a dataclass's fields without its sentence, and with None for the numbers that JSON cannot hold."""
    fields = {key: value for key, value in asdict(part).items() if key not in ("sentence", "sentences")}
    return {
        key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in fields.items()
    }
