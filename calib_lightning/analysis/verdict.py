"""What a report concludes, as sentences and as summary.json."""

import json
import math
from dataclasses import asdict, dataclass
from typing import Any, Literal, Self

import numpy as np

from calib_lightning.analysis.advice import Advice, advise, outdated
from calib_lightning.analysis.findings import Findings
from calib_lightning.analysis.guarantees import AbstentionSettings
from calib_lightning.analysis.next_step import next_step
from calib_lightning.analysis.operating_point import OperatingPoint, operating_point
from calib_lightning.analysis.recommendation import Recommendation
from calib_lightning.analysis.results import clean_rows
from calib_lightning.analysis.weak_spots import Spot, find_weak_spots, spot, weak_spot_sentences
from calib_lightning.base import format_of
from calib_lightning.metrics import LEVEL, clopper_pearson, consistency, independent_rows
from calib_lightning.runs import CLEAN, Record, RunFolder

_CLOSE_ENOUGH = 0.03  # To be called calibrated, the whole 95% interval of the accuracy must be so near the confidence.
_Finding = Literal["overconfident", "underconfident", "miscalibrated", "calibrated", "too few images"]


@dataclass(frozen=True)
class CalibrationTest:
    finding: _Finding
    n: int
    gap: float  # Mean confidence minus accuracy.
    chance: float  # The gap that a calibrated model stays within.
    p_value: float
    sentence: str

    @classmethod
    def of(cls, record: Record, groups: np.ndarray | None = None) -> Self:
        rows = independent_rows(len(record.ids), groups)
        confidence, correct = np.exp(record.log_probs.max(axis=1)[rows], dtype=np.float64), record.correct[rows]
        found = consistency(confidence, correct)
        widest_gap = np.abs(confidence.mean() - np.array(clopper_pearson(correct.sum(), len(rows)))).max()
        finding: _Finding = "calibrated" if widest_gap <= _CLOSE_ENOUGH else "too few images"
        if found.p_value <= LEVEL:
            one_way: _Finding = "overconfident" if found.gap > 0 else "underconfident"
            finding = one_way if round(abs(found.gap), 12) > found.chance else "miscalibrated"
        opening = {
            "miscalibrated": "It is miscalibrated at some levels of confidence, though on average",
            "calibrated": "We find no sign that it is over- or underconfident:",
            "too few images": "There are too few images to tell whether it is over- or underconfident:",
        }.get(finding, f"It is {finding}:")
        opening += " on one image of each group," * (groups is not None)
        gap = f"{100 * abs(found.gap):.1f} points {'above' if found.gap > 0 else 'below'}"
        doubt = f"where chance gives up to {100 * found.chance:.1f}"
        if finding == "too few images":
            doubt = f"and the true gap could be {100 * widest_gap:.1f}"
        sentence = f"{opening} its confidence is {gap} its accuracy, {doubt}."
        return cls(finding, len(rows), found.gap, found.chance, found.p_value, sentence)


@dataclass(frozen=True)
class Verdict:
    advice: Advice
    recommendation: Recommendation
    clean: Spot
    calibration: CalibrationTest
    abstention: OperatingPoint
    worst: dict[str, Spot]
    has_met_autoattack: bool
    outdated: list[str]
    next_step: tuple[str, str] | None  # What it is for, and the command.

    @classmethod
    def of(cls, run: RunFolder, found: Findings, settings: AbstentionSettings) -> Self:
        records, predictor = run.records, found.recommendation.predictor
        point = operating_point(records, predictor, found.guarantees.get(predictor.name), settings)
        clean = records.load(predictor, CLEAN)
        advice = advise(records, predictor, found.guarantees.get(predictor.name), settings)
        return cls(
            advice,
            found.recommendation,
            spot("clean test images", clean_rows(found.results).loc[predictor.name]),
            CalibrationTest.of(clean, records.groups(clean)),
            point,
            find_weak_spots(records, found.results, found.breakdown, predictor),
            bool((found.results["attack"] == "autoattack").any()),
            list(outdated(run, predictor)),
            next_step(run, found, point, advice),
        )

    @property
    def sentences(self) -> list[str]:
        """The advice, and then one or two on each subject."""
        return [self.advice.sentence, *self.findings]

    @property
    def findings(self) -> list[str]:
        clean, subject = self.clean, "It" if self.recommendation.sentence else "The model"
        accuracy = (
            f"{subject} gets {clean.accuracy:.1%} of {clean.n:,} test images right "
            f"({clean.accuracy_low:.1%} to {clean.accuracy_high:.1%})."
        )
        choice = self.recommendation.sentence
        if self.advice.advice == "do_not_ship":
            choice = choice.replace("We recommend", "The best predictor is", 1)
        parts = *self.outdated, choice, f"{accuracy} {self.calibration.sentence}", self.abstention.sentence
        return [each for each in (*parts, " ".join(weak_spot_sentences(self.worst, self.has_met_autoattack))) if each]

    def as_json(self) -> str:
        chosen, constant = self.recommendation, self.advice.constant
        document = {
            "made_by": "calib_lightning",
            "format": format_of("summary"),
            "advice": self.advice.advice,
            "reasons": self.advice.reasons,
            "constant": constant and {key: _numbers(constant)[key] for key in ("accuracy", "nll")},
            "recommended": chosen.predictor.name if chosen.is_chosen else None,
            "cheapest_within_noise": chosen.cheapest.name if chosen.is_chosen else None,
            "predictor": chosen.predictor.name,
            **{name: _numbers(getattr(self, name)) for name in ("clean", "calibration", "abstention")},
            "worst": {kind.replace(" ", "_"): _numbers(each) for kind, each in self.worst.items()},
            "sentences": self.sentences,
            "next_command": self.next_step and self.next_step[1],
        }
        return json.dumps(document, indent=1, ensure_ascii=False) + "\n"


def _numbers(part: Any) -> dict[str, Any]:
    values = {key: value for key, value in asdict(part).items() if key != "sentence"}
    return {key: None if isinstance(each, float) and not math.isfinite(each) else each for key, each in values.items()}
