"""The form that every trained method takes: fixed members, and a readout that pools them."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from calib_lightning.base import UserError, copy_model, describe
from calib_lightning.contracts import Score
from calib_lightning.models import FrozenBackbone, shared_backbone
from calib_lightning.predictors.activations import KeepingWhatFits
from calib_lightning.predictors.features import FeatureScore, FeatureTap
from calib_lightning.predictors.members import Members, Run, by_member, run_at_once
from calib_lightning.predictors.readouts import Prediction, Readout, SoftmaxMean

_NEEDS_MODULES = "a Predictor needs an nn.Module, or a list of them"


class MemberOutputs(NamedTuple):
    outputs: Tensor  # [M, N, ·], as the readout takes them. A member that is a predictor gives log-probabilities.
    logits: Tensor  # [L, N, K], of the predictor's `leaves`.
    features: Tensor | None = None  # [N, D], if they were asked for.


class Predictor(nn.Module):
    """Averages the probabilities of one or more models.

    Calling it takes pixels [N, C, H, W] in [0, 1] to the log of the mean probability [N, K], with gradients for the
    pixels. It is always in evaluation mode, and can be a member of another.

    Args:
        members: A module from pixels to logits [N, K], or several. They are copied, so yours stay as they are.
        readout: How their outputs become probabilities. By default, the mean of their softmax.
    """

    def __init__(self, members: nn.Module | Iterable[nn.Module], readout: Readout | None = None) -> None:
        super().__init__()
        self.members = members if isinstance(members, Members) else _copied(members)
        self.readout = readout or SoftmaxMean()
        self._backbone = shared_backbone(self.members)  # If they are all heads on one, it runs once for them all.
        self.scores: dict[str, Score | FeatureScore] = {}  # Beyond those of the readout.
        self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> "Predictor":
        """Members are fixed: nothing may switch on their dropout or move their BatchNorm statistics."""
        return super().train(False)

    @property
    def frozen_backbone(self) -> FrozenBackbone | None:
        """The one whose features it takes in place of pixels, if any. Features have no mirror image."""
        return None if self.members.mirrors else self._backbone

    def forward(self, pixels: Tensor) -> Tensor:
        holds_many = pixels.requires_grad and self.members.passes > 1 and not self._backbone
        run = KeepingWhatFits(pixels.device) if holds_many else run_at_once
        return self.readout(torch.cat([self.members(self._inputs(view), run) for view in self._views(pixels)]))

    def predict(self, pixels: Tensor) -> Prediction:
        """The `log_probs` [N, K] of pixels [N, C, H, W], and their `uncertainties`, each [N], by name."""
        return self.read_out(self.run_members(pixels, with_features=self.needs_features))

    @property
    def needs_features(self) -> bool:
        return any(isinstance(score, FeatureScore) for score in self.scores.values())

    @property
    def passes(self) -> int:
        """The forward passes that one image takes."""
        inner = [member.passes for member in self.members if isinstance(member, Predictor)]
        passes = sum(inner) + len(self.members) - len(inner) if inner else self.members.passes
        return (1 if self._backbone else passes) * (1 + self.members.mirrors)

    def run_members(self, pixels: Tensor, run: Run = run_at_once, with_features: bool = False) -> MemberOutputs:
        """All that `read_out` needs. A mirror image's outputs count as those of further members."""
        views = [self._inputs(view, run) for view in self._views(pixels)]
        tap = FeatureTap(run) if with_features and not self._backbone else None
        outputs, logits = map(torch.cat, zip(*(self._run_view(view, tap or run) for view in views), strict=True))
        return MemberOutputs(outputs, logits, tap.features if tap else views[0] if with_features else None)

    def _run_view(self, inputs: Tensor, run: Run) -> tuple[Tensor, Tensor]:
        if not any(isinstance(member, Predictor) for member in self.members):
            outputs = self.members(inputs, run)
            return outputs, self.readout.logits(outputs.float())
        votes, logits = [], []
        for member in self.members:
            inner = member if isinstance(member, Predictor) else None
            outputs, own = inner.run_members(inputs, run)[:2] if inner else [by_member(run(member, inputs))] * 2
            votes.append(inner.readout(outputs)[None] if inner else outputs)
            logits.append(own)
        return torch.cat(votes), torch.cat(logits)

    def read_out(self, outputs: MemberOutputs) -> Prediction:
        prediction = self.readout.predict(outputs.outputs)
        scores = {name: _scored(name, score, outputs) for name, score in self.scores.items()}
        return replace(prediction, uncertainties=prediction.uncertainties | scores)

    def mirroring(self) -> "Predictor":
        """A predictor that shares all with this one, and averages each image with its mirror image."""
        return self.scored_by({}, self.members.mirroring())

    def calibrated(self, calibrator: nn.Module) -> "Predictor":
        """A predictor that shares these members, with this calibrator in place of any other."""
        readout = copy.deepcopy(self.readout)
        readout.calibrator = calibrator
        return Predictor(self.members, readout)

    def scored_by(self, scores: Mapping[str, Score | FeatureScore], members: Members | None = None) -> "Predictor":
        """A predictor that shares this readout and these members, or has other `members`, and adds these scores."""
        predictor = Predictor(self.members if members is None else members, self.readout)
        predictor.scores = {**self.scores, **scores}
        return predictor

    def leaves(self) -> Iterator[tuple[nn.Module, Readout]]:
        """Each member with the readout of its outputs. One that is itself a predictor gives its own members."""
        for member in self.members:
            yield from member.leaves() if isinstance(member, Predictor) else [(member, self.readout)]

    def _inputs(self, pixels: Tensor, run: Run = run_at_once) -> Tensor:
        """What the members take. With a frozen backbone, its features [N, D] may be given in the first place."""
        return run(self._backbone, pixels) if self._backbone and pixels.ndim > 2 else pixels

    def _views(self, pixels: Tensor) -> list[Tensor]:
        return [pixels, pixels.flip(-1)] if self.members.mirrors else [pixels]


def _copied(models: nn.Module | Iterable[nn.Module]) -> Members:
    is_several = isinstance(models, Iterable) and not isinstance(models, nn.Sequential)
    # Each is copied as it comes, since a generator may load other weights into one module.
    copies = [_member(model) for model in (models if is_several else [models])]  # type: ignore[union-attr]
    if not copies:
        raise UserError(_NEEDS_MODULES)
    return Members(copies)


def _member(model: object) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise UserError(_NEEDS_MODULES)
    return copy_model(model)


def _scored(name: str, score: Score | FeatureScore, outputs: MemberOutputs) -> Tensor:
    _, logits, features = outputs
    if isinstance(score, FeatureScore):
        assert features is not None
        return score.score(logits, features)
    values = score(logits.clone())
    if getattr(values, "shape", None) != logits.shape[1:2]:
        raise UserError(f"the score {name} must take logits {list(logits.shape)} to [N], and gave {describe(values)}")
    values = torch.as_tensor(values).float()
    if not torch.compiler.is_compiling() and values.isnan().any() and logits.isfinite().all():
        raise UserError(f"the score {name} gave NaN")
    return values
