"""One look at unlabelled images: whether they have drifted, and the predictor adapted to them."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import scipy
import torch
from scipy.special import softmax
from torch import Tensor, nn

from calib_lightning.base import UserError, progress
from calib_lightning.evaluation import InferenceSettings
from calib_lightning.models import device_of
from calib_lightning.monitoring.accuracy import (
    AccuracyEstimate,
    chance_variation,
    reweight_to_prior,
    shrink_prior,
    total_variation,
)
from calib_lightning.monitoring.batchnorm import EARLY_LAYER_SHARE
from calib_lightning.monitoring.drift import Drift
from calib_lightning.monitoring.reference import Reference
from calib_lightning.monitoring.sample import ObservedOutputs, Sample, observe_outputs, split_into_batches
from calib_lightning.monitoring.stream import Tally
from calib_lightning.predictors import Affine, Predictor, run_at_once

FEWEST_TO_SHOW_SHIFT = 30  # That can show whether there is a shift.
# The most that the classes may move the early BatchNorm layers' statistics, in nats a channel, if those are to adapt
# under label shift. experiments/shift/class_signal.py has networks on either side.
MOST_CLASS_SIGNAL = 0.08
# The validation accuracy from which the prior may move for changed images. See experiments/shift/weak_models.py.
LEAST_ACCURACY_FOR_PRIOR = 0.75

_MOST_ROUNDS = 6  # Of adapting all BatchNorm layers and estimating the class shares again.
_CONVERGED = 0.02  # The total variation between two rounds' class shares under which the rounds stop.
# Changed images mislead the estimate of the class shares. On corrupted validation images it erred by up to this much.
_SHARES_ERROR = 0.1
_STRANGE_QUANTILE = 0.95  # Of the held-out images' novelty. An image above it is strange.
_MOST_STRANGE = 0.5  # The share of strange images that allows an estimate. No corrupted validation set came near it.
_HIGHEST_TEMPERATURE = 3.0  # That adaptation may apply on top of the reference's.
_HEDGE = 0.05  # The weight of the old class shares in a hedged prediction.


@dataclass(frozen=True)
class Assessment:
    """What N unlabelled images show, against the reference of a predictor's own images."""

    reference: Reference
    drift: Drift
    tally: Tally  # What the images add to the test of a stream.
    before: np.ndarray  # [N, K], the probabilities with the reference's temperature.
    after: np.ndarray  # The same once BatchNorm is adapted. If it was not, this is the very array `before`.
    found_shares: np.ndarray  # [K], the class shares as estimated.
    shares: np.ndarray  # [K], those that adaptation assumes: the reference's, unless there is evidence of label shift.
    members: Predictor  # The predictor that gave `after`, with no calibrator.
    independent: int  # The number of images, with each group and each set of copies as one.
    strange_share: float  # The share of the images whose novelty is above that of 19 in 20 held-out ones.

    @property
    def doubt(self) -> str | None:
        """The reason why the accuracy cannot be estimated, or None if it can."""
        if self.independent < FEWEST_TO_SHOW_SHIFT:
            return "too few of them are distinct"
        if self.drift.changed and self.strange_share > _MOST_STRANGE:
            return "they are stranger to the model than any images that its estimate was checked on"
        if self.drift.changed and _shows_label_shift(self.found_shares, self.reference, self.independent):
            return "both the images and the mix of answers have changed, just as when the model is confidently wrong"
        return None

    @property
    def is_ambiguous(self) -> bool:
        """Whether the apparent label shift could be damage instead.

        Images that are damaged beyond recognition all look like a few classes, just as those classes alone would.
        """
        return bool(self.drift.changed) and self._prior_shift > 0

    @cached_property
    def temperature(self) -> float:
        """The temperature, on top of the reference's, that lowers the mean confidence to the estimated accuracy."""
        if not self.drift.changed:
            return 1.0
        validated = self.reference.validated
        accuracy = validated.estimate(self.after, self.shares, self.after.max(axis=1), self.independent).accuracy
        log_probs = np.log(self.after.clip(min=1e-300))

        def overconfidence(temperature: float) -> float:
            return softmax(log_probs / temperature, axis=1).max(axis=1).mean() - accuracy

        if overconfidence(1) <= 0:
            return 1.0
        if overconfidence(_HIGHEST_TEMPERATURE) >= 0:
            return _HIGHEST_TEMPERATURE
        return scipy.optimize.brentq(overconfidence, 1, _HIGHEST_TEMPERATURE)

    @property
    def changes(self) -> list[str]:
        """The names of the parts that adaptation moves."""
        moved = {
            "BatchNorm": self.after is not self.before,
            "prior": self._prior_shift > 0,
            "temperature": self.temperature > 1,
        }
        return [name for name, has_moved in moved.items() if has_moved]

    @property
    def sentence(self) -> str:
        """A sentence that tells the user what adaptation did."""
        if not self.changes:
            finding = "nothing that it can safely move for this shift" if self.drift.found else "no shift"
            return f"Adaptation declined: it found {finding} (p = {self.drift.p_value:.2g})."
        descriptions = {
            "BatchNorm": "moved BatchNorm's statistics",
            "prior": f"moved {self._prior_shift:.0%} of the class prior",
            "temperature": f"multiplied the temperature by {self.temperature:.2f}",
        }
        *others, last = (descriptions[name] for name in self.changes)
        actions = f"{', '.join(others)} and {last}" if others else last
        sentence = f"Adaptation {actions}, by {len(self.before):,} images."
        if self.is_ambiguous:
            sentence += " Badly damaged images can mimic new class shares, so look at some."
        return sentence

    def adapted(self) -> Predictor:
        """Return the adapted predictor, whose calibrator takes the place of any other.

        That applies both temperatures, and then a logit adjustment: z ← z / (T₁ T₂) + log(new prior / old prior).
        """
        source_shares = self.reference.validated.shares
        scale = 1 / (self.reference.scores.temperature * self.temperature)
        adjustment = torch.from_numpy(np.log(self.shares / self._old_prior))
        affine = Affine(torch.full((len(source_shares),), scale), adjustment)
        calibrator = nn.Sequential(affine, _Hedge(source_shares)) if self.is_ambiguous else affine
        return self.members.calibrated(calibrator.to(device_of(self.members)))

    def estimate(self, answers: np.ndarray | None = None) -> AccuracyEstimate | None:
        """Estimate the accuracy with no adaptation, or return None if there is a `doubt`.

        Give the predicted classes as `answers` [N] if the predictor has a calibrator that may change them.
        """
        if self.doubt:
            return None
        if answers is None:
            answers = self.before.argmax(axis=1)
        validated = self.reference.validated
        adapted_probs = reweight_to_prior(self.after, self.shares, self._old_prior)
        of_answers = adapted_probs[np.arange(len(answers)), answers]
        estimate = validated.estimate(self.before, self.shares, of_answers, self.independent)
        if not self.drift.found or estimate.accuracy <= validated.accuracy:
            return estimate
        # After a shift, more confidence is no evidence of more accuracy: the model may give everything one class.
        excess = estimate.accuracy - validated.accuracy
        return replace(estimate, accuracy=validated.accuracy, low=max(0, estimate.low - excess))

    @property
    def _old_prior(self) -> np.ndarray:
        """The class prior that `shares` replace. With no label shift it is `shares`, so no probability changes."""
        return self.reference.validated.prior if self._prior_shift else self.shares

    @property
    def _prior_shift(self) -> float:
        """The total variation between the class shares that adaptation assumes and the reference's."""
        return total_variation(self.shares, self.reference.validated.shares)


def require_enough_for_shift(count: int) -> None:
    """Refuse a number of images that is too small to show a shift."""
    if count < FEWEST_TO_SHOW_SHIFT:
        images = "image" if count == 1 else "images"
        raise UserError(
            f"{count} {images} cannot show whether there is a shift: it takes at least {FEWEST_TO_SHOW_SHIFT}"
        )


@torch.no_grad()
def assess_shift(
    predictor: Predictor,
    reference: Reference,
    sample: Sample,
    inference: InferenceSettings,
    false_alarm_rate: float = 0.05,
) -> Assessment:
    """Test a sample for drift, estimate its class shares, and adapt BatchNorm to it if the images have changed.

    The sample must be in a random order, since BatchNorm's new statistics grow batch by batch.
    """
    require_enough_for_shift(len(sample))
    members = predictor.calibrated(nn.Identity())
    validated = reference.validated
    observed = observe_outputs(members, sample.inputs, inference)
    rows = sample.independent_rows()
    before = after = reference.probabilities(observed.log_probs)
    scalars, predicted_groups = _tested_values(reference, sample, observed, rows)
    group_shares = reference.by_group(validated.shares_in(before[rows]))
    drift = reference.histograms.test(scalars, predicted_groups, group_shares, false_alarm_rate)

    novelty = reference.scores.novelty(observed.logits, observed.features)
    strange_share = float((novelty > reference.known.quantile(_STRANGE_QUANTILE)).double().mean())

    estimated_shares = validated.shares_in(before)
    is_label_shift_alone = drift.found and not drift.changed
    shares = estimated_shares if is_label_shift_alone else validated.shares
    if drift.changed and _can_adapt_batchnorm(members, reference, estimated_shares, len(rows)):
        # BatchNorm's targets and the class shares each depend on the other, so they are found in turns.
        depths = [EARLY_LAYER_SHARE] + [1] * _MOST_ROUNDS
        for depth in progress(depths, "Adapting", unit="round", leave=False):
            adapted, after = _adapt_batchnorm(members, reference, sample.inputs, shares, depth, inference)
            estimated_shares = validated.shares_in(after)
            previous_shares = shares
            shares = shrink_prior(estimated_shares, validated.shares, len(rows), _SHARES_ERROR)
            if depth == 1 and total_variation(shares, previous_shares) < _CONVERGED:
                break
        # With a weak model or strange images, the turns can run away to one class, whichever classes are there.
        may_run_away = validated.accuracy < LEAST_ACCURACY_FOR_PRIOR or strange_share > _MOST_STRANGE
        if may_run_away and total_variation(shares, validated.shares) > 0:
            after, shares, estimated_shares = before, validated.shares, validated.shares_in(before)
        else:
            members = adapted

    return Assessment(
        reference=reference,
        drift=drift,
        tally=Tally.of(reference.histograms, scalars, predicted_groups),
        before=before,
        after=after,
        found_shares=estimated_shares,
        shares=shares,
        members=members,
        independent=len(rows),
        strange_share=strange_share,
    )


def tally_sample(predictor: Predictor, reference: Reference, sample: Sample, inference: InferenceSettings) -> Tally:
    """Return the `tally` that `assess_shift` would, with none of its other work, for a sample of any size."""
    observed = observe_outputs(predictor.calibrated(nn.Identity()), sample.inputs, inference)
    return Tally.of(reference.histograms, *_tested_values(reference, sample, observed, sample.independent_rows()))


def _tested_values(
    reference: Reference, sample: Sample, observed: ObservedOutputs, rows: np.ndarray
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Return what drift is tested on in these `rows` [R]: the scalars [R] by name, and the answers' groups [R]."""
    scalars = {name: values[rows] for name, values in reference.scalars(sample, observed).items()}
    return scalars, reference.groups[observed.log_probs.argmax(1)].numpy()[rows]


class _Hedge(nn.Module):
    """A mixture with the old class shares s, p ← (1 − ε) p + ε s, which bounds the loss if the new ones are wrong."""

    kept: Tensor  # [K], log(ε s).

    def __init__(self, shares: np.ndarray) -> None:
        super().__init__()
        self.register_buffer("kept", torch.from_numpy(np.log(_HEDGE * shares)).float())

    def forward(self, log_probs: Tensor) -> Tensor:
        return torch.logaddexp(log_probs + math.log1p(-_HEDGE), self.kept)


def _shows_label_shift(shares: np.ndarray, reference: Reference, count: int) -> bool:
    """Tell whether class shares that were estimated from `count` changed images are new, beyond chance and error."""
    source_shares = reference.validated.shares
    return total_variation(shares, source_shares) > chance_variation(source_shares, count) + _SHARES_ERROR


def _can_adapt_batchnorm(predictor: Predictor, reference: Reference, shares: np.ndarray, count: int) -> bool:
    """Tell whether BatchNorm can safely adapt to `count` images with these estimated class `shares`.

    The early layers adapt before the shares are known. Where they tell the classes apart, that erases a label shift.
    """
    if not reference.moments.exist:
        return False
    group_shares = torch.from_numpy(reference.by_group(reference.validated.shares))
    ignores_classes = reference.moments.early_class_signal(predictor, group_shares) <= MOST_CLASS_SIGNAL
    return ignores_classes or not _shows_label_shift(shares, reference, count)


def _adapt_batchnorm(
    predictor: Predictor,
    reference: Reference,
    inputs: Tensor,
    shares: np.ndarray,
    depth: float,
    inference: InferenceSettings,
) -> tuple[Predictor, np.ndarray]:
    """Return a copy with BatchNorm adapted to the `inputs`, and its probabilities [N, K] for them.

    `shares` [K] are their assumed class shares. `depth` is the share of the layers that adapt, from the first on.
    """

    def run(member: nn.Module, pixels: Tensor) -> Tensor:
        with inference.autocast(pixels.device):
            return run_at_once(member, pixels).float()

    adapted, settle = reference.moments.adapting(predictor, torch.from_numpy(reference.by_group(shares)), depth)
    log_probs = torch.cat(
        [adapted.readout(adapted.run_members(batch, run).outputs).cpu() for batch in split_into_batches(inputs)]
    )
    settle()
    return adapted, reference.probabilities(log_probs)
