"""What a report concludes, as sentences and as summary.json."""

import json
import math
from dataclasses import asdict, dataclass
from typing import Any, Literal, Self

import numpy as np

from calib_lightning.metrics.consistency import LEVEL, consistency
from calib_lightning.metrics.guarantees import one_of_each
from calib_lightning.report import weak_spots
from calib_lightning.report.findings import Findings
from calib_lightning.report.guarantees import AbstentionSettings
from calib_lightning.report.next_step import next_step
from calib_lightning.report.operating_point import OperatingPoint, operating_point
from calib_lightning.report.recommendation import Recommendation
from calib_lightning.report.results import clean_rows
from calib_lightning.report.weak_spots import Spot
from calib_lightning.store.conditions import CLEAN
from calib_lightning.store.files import format_of
from calib_lightning.store.records import Record
from calib_lightning.store.run import RunFolder

_TOO_COARSE = 0.03  # If chance gives a larger gap between confidence and accuracy, finding none says little.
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
        rows = np.arange(len(record.ids)) if groups is None else one_of_each(groups, 0)
        found = consistency(np.exp(record.log_probs.max(axis=1)[rows], dtype=np.float64), record.correct[rows])
        finding: _Finding = "too few images" if found.chance > _TOO_COARSE else "calibrated"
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
        sentence = f"{opening} its confidence is {gap} its accuracy, where chance gives up to {100 * found.chance:.1f}."
        return cls(finding, len(rows), found.gap, found.chance, found.p_value, sentence)


@dataclass(frozen=True)
class Verdict:
    recommendation: Recommendation
    clean: Spot
    calibration: CalibrationTest
    abstention: OperatingPoint
    worst: dict[str, Spot]
    next_step: tuple[str, str] | None  # What it is for, and the command.

    @classmethod
    def of(cls, run: RunFolder, found: Findings, settings: AbstentionSettings) -> Self:
        records, predictor = run.records, found.recommendation.predictor
        point = operating_point(records, predictor, found.guarantees.get(predictor.name), settings)
        clean = records.load(predictor, CLEAN)
        return cls(
            found.recommendation,
            weak_spots.spot("clean test images", clean_rows(found.results).loc[predictor.name]),
            CalibrationTest.of(clean, records.groups(clean)),
            point,
            weak_spots.weak_spots(found.results, found.breakdown, predictor.name),
            next_step(run, found, point),
        )

    @property
    def sentences(self) -> list[str]:
        """One or two on each subject."""
        clean, subject = self.clean, "It" if self.recommendation.sentence else "The model"
        accuracy = (
            f"{subject} gets {clean.accuracy:.1%} of {clean.n:,} test images right "
            f"({clean.accuracy_low:.1%} to {clean.accuracy_high:.1%})."
        )
        parts = self.recommendation.sentence, f"{accuracy} {self.calibration.sentence}", self.abstention.sentence
        return [each for each in (*parts, " ".join(weak_spots.sentences(self.worst))) if each]

    def as_json(self) -> str:
        chosen = self.recommendation
        document = {
            "made_by": "calib_lightning",
            "format": format_of("summary"),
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
