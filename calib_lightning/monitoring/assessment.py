"""One look at unlabelled images: whether they have drifted, and the predictor adapted to them."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from scipy.optimize import brentq
from scipy.special import softmax
from torch import Tensor, nn

from calib_lightning.base import UserError, progress
from calib_lightning.evaluation import InferenceSettings
from calib_lightning.models import device_of
from calib_lightning.monitoring.accuracy import Estimate, chance_variation, reweighted, shrink_prior, total_variation
from calib_lightning.monitoring.batchnorm import EARLY_LAYERS
from calib_lightning.monitoring.drift import Drift
from calib_lightning.monitoring.reference import Reference
from calib_lightning.monitoring.sample import Sample, in_batches, observe
from calib_lightning.predictors import Affine, Predictor, run_at_once

FEWEST_IMAGES = 30
_ROUNDS, _SETTLED = 6, 0.02
# Changed images mislead the estimate of the class shares. On corrupted validation images it erred by up to this much.
_SHARES_ERROR = 0.1
MOST_CLASS_SIGNAL = 0.08  # experiments/shift/class_signal.py has networks on either side.
_MOST_STRANGE = 0.5  # The share of strange images, which no corruption of validation images brought near this.
_HOTTEST, _HEDGE = 3.0, 0.05


class _Hedge(nn.Module):
    """Gives a little of every probability back to the old class shares, which bounds the loss if the new are wrong."""

    kept: Tensor

    def __init__(self, shares: np.ndarray) -> None:
        super().__init__()
        self.register_buffer("kept", torch.from_numpy(np.log(_HEDGE * shares)).float())

    def forward(self, log_probs: Tensor) -> Tensor:
        return torch.logaddexp(log_probs + math.log1p(-_HEDGE), self.kept)


@dataclass(frozen=True)
class Assessment:
    """Of N images."""

    reference: Reference
    drift: Drift
    before: np.ndarray  # [N, K], with the reference's temperature.
    after: np.ndarray  # The same once BatchNorm is adapted, which may have changed nothing.
    found_shares: np.ndarray  # [K], as estimated.
    shares: np.ndarray  # [K], as far as that is believed.
    members: Predictor  # That gave `after`, with no calibrator.
    independent: int  # The number of images, with each group and each set of copies as one.
    strange_share: float  # Of the images, whose novelty is above that of 19 in 20 held-out ones.

    @property
    def doubt(self) -> str | None:
        """Why there can be no estimate of the accuracy, if there cannot."""
        if self.independent < FEWEST_IMAGES:
            return "too few of them are distinct"
        if self.drift.changed and self.strange_share > _MOST_STRANGE:
            return "they are stranger to the model than any images that its estimate was checked on"
        if self.drift.changed and _have_moved(self.found_shares, self.reference, self.independent):
            return "both the images and the mix of answers have changed, just as when the model is confidently wrong"
        return None

    @property
    def is_ambiguous(self) -> bool:
        """Images that are damaged beyond recognition all look like a few classes, just as those classes alone would."""
        return bool(self.drift.changed) and self._moved > 0

    @cached_property
    def temperature(self) -> float:
        """On top of the reference's: it lowers the mean confidence of `after` to its estimated accuracy."""
        if not self.drift.changed:
            return 1.0
        validated = self.reference.validated
        target = validated.estimate(self.after, self.shares, self.after.max(axis=1), self.independent).accuracy
        log_probs = np.log(self.after.clip(min=1e-300))

        def excess(temperature: float) -> float:
            return softmax(log_probs / temperature, axis=1).max(axis=1).mean() - target

        return 1.0 if excess(1) <= 0 else _HOTTEST if excess(_HOTTEST) >= 0 else brentq(excess, 1, _HOTTEST)

    def adapted(self) -> Predictor:
        """With its own calibrator in place of any other: the two temperatures, and then the new prior."""
        source, scale = self.reference.validated.shares, 1 / (self.reference.scores.temperature * self.temperature)
        prior = Affine(torch.full((len(source),), scale), torch.from_numpy(np.log(self.shares / self._old_prior)))
        calibrator = nn.Sequential(prior, _Hedge(source)) if self.is_ambiguous else prior
        return self.members.calibrated(calibrator.to(device_of(self.members)))

    def estimate(self, answers: np.ndarray | None = None) -> Estimate | None:
        """Returns the accuracy with no adaptation, unless there is a `doubt`.

        `answers` [N] are those of a calibrator that may change them.
        """
        if self.doubt:
            return None
        validated, answers = self.reference.validated, self.before.argmax(axis=1) if answers is None else answers
        adapted = reweighted(self.after, self.shares, self._old_prior)[np.arange(len(answers)), answers]
        found = validated.estimate(self.before, self.shares, adapted, self.independent)
        if not self.drift.found or found.accuracy <= validated.accuracy:
            return found
        # After a shift, more confidence is no evidence of more accuracy: the model may give everything one class.
        excess = found.accuracy - validated.accuracy
        return replace(found, accuracy=validated.accuracy, low=max(0, found.low - excess))

    @property
    def _old_prior(self) -> np.ndarray:
        """That which `shares` take the place of. Where they have not moved, the probabilities stay as they are."""
        return self.reference.validated.prior if self._moved else self.shares

    @property
    def _moved(self) -> float:
        return total_variation(self.shares, self.reference.validated.shares)

    @property
    def changes(self) -> list[str]:
        """What adaptation moves."""
        moved = {
            "BatchNorm": self.after is not self.before,
            "prior": self._moved > 0,
            "temperature": self.temperature > 1,
        }
        return [name for name, has_moved in moved.items() if has_moved]

    @property
    def sentence(self) -> str:
        """What adaptation did."""
        if not self.changes:
            why = "nothing that it can safely move for this shift" if self.drift.found else "no shift"
            return f"Adaptation declined: it found {why} (p = {self.drift.p_value:.2g})."
        described = {
            "BatchNorm": "moved BatchNorm's statistics",
            "prior": f"moved {self._moved:.0%} of the class prior",
            "temperature": f"multiplied the temperature by {self.temperature:.2f}",
        }
        *others, last = (described[name] for name in self.changes)
        doubt = " Badly damaged images can mimic new class shares, so look at some." * self.is_ambiguous
        return f"Adaptation {', '.join(others)}{' and ' * bool(others)}{last}, by {len(self.before):,} images.{doubt}"


def require_enough(count: int) -> None:
    if count < FEWEST_IMAGES:
        raise UserError(
            f"{count} image{'s' * (count != 1)} cannot show whether there is a shift: it takes at least {FEWEST_IMAGES}"
        )


@torch.no_grad()
def assess(
    predictor: Predictor,
    reference: Reference,
    sample: Sample,
    inference: InferenceSettings,
    false_alarm_rate: float = 0.05,
) -> Assessment:
    """The sample must be in a random order."""
    require_enough(len(sample))
    members, validated = predictor.calibrated(nn.Identity()), reference.validated
    seen, rows = observe(members, sample.inputs, inference), sample.independent_rows()
    before = after = reference.probabilities(seen.log_probs)
    drift = reference.histograms.test(
        {name: values[rows] for name, values in reference.scalars(sample, seen).items()},
        reference.groups.numpy()[before[rows].argmax(axis=1)],
        reference.by_group(validated.shares_in(before[rows])),
        false_alarm_rate,
    )
    found = validated.shares_in(before)
    shares = found if drift.found and not drift.changed else validated.shares
    if drift.changed and _can_renormalise(members, reference, found, len(rows)):
        for depth in progress([EARLY_LAYERS] + [1] * _ROUNDS, "Adapting", unit="round", leave=False):
            adapted, after = _renormalised(members, reference, sample.inputs, shares, depth, inference)
            found = validated.shares_in(after)
            assumed, shares = shares, shrink_prior(found, validated.shares, len(rows), _SHARES_ERROR)
            if depth == 1 and total_variation(shares, assumed) < _SETTLED:
                break
        members = adapted
    is_strange = reference.scores.novelty(seen.logits, seen.features) > reference.known.quantile(0.95)
    return Assessment(
        reference, drift, before, after, found, shares, members, len(rows), float(is_strange.double().mean())
    )


def _have_moved(shares: np.ndarray, reference: Reference, count: int) -> bool:
    """Tells whether the shares that were estimated from `count` changed images are new, beyond their error."""
    source = reference.validated.shares
    return total_variation(shares, source) > chance_variation(source, count) + _SHARES_ERROR


def _can_renormalise(predictor: Predictor, reference: Reference, shares: np.ndarray, count: int) -> bool:
    """The early layers adapt before the shares are known. Where they tell the classes apart, that erases new ones."""
    if not reference.moments.exist:
        return False
    source = torch.from_numpy(reference.by_group(reference.validated.shares))
    is_safe = reference.moments.early_class_signal(predictor, source) <= MOST_CLASS_SIGNAL
    return is_safe or not _have_moved(shares, reference, count)


def _renormalised(
    predictor: Predictor,
    reference: Reference,
    inputs: Tensor,
    shares: np.ndarray,
    depth: float,
    inference: InferenceSettings,
) -> tuple[Predictor, np.ndarray]:
    """A copy with BatchNorm adapted to images in these class shares, and its probabilities for them."""

    def run(member: nn.Module, pixels: Tensor) -> Tensor:
        with inference.autocast(pixels.device):
            return run_at_once(member, pixels).float()

    adapted, settle = reference.moments.adapting(predictor, torch.from_numpy(reference.by_group(shares)), depth)
    log_probs = torch.cat(
        [adapted.readout(adapted.run_members(batch, run).outputs).cpu() for batch in in_batches(inputs)]
    )
    settle()
    return adapted, reference.probabilities(log_probs)
