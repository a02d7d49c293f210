"""The form that every trained method takes: fixed members, and a readout that pools them."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from calib_lightning.base import UserError, copy_model, describe_value
from calib_lightning.contracts import Score
from calib_lightning.models import FrozenBackbone, are_features, shared_backbone
from calib_lightning.predictors.activations import CheckpointingRunner
from calib_lightning.predictors.custom_scores import CustomScore
from calib_lightning.predictors.features import FeatureScore, FeatureTap
from calib_lightning.predictors.members import Members, ModuleRunner, move_members_first, run_at_once
from calib_lightning.predictors.readouts import Prediction, Readout, SoftmaxMean

_NEEDS_MODULES = "a Predictor needs an nn.Module, or a list of them"


class MemberOutputs(NamedTuple):
    """What a predictor's members give for a batch, before the readout pools it."""

    outputs: Tensor  # [M, N, ·], as the readout takes them. A member that is a predictor gives log-probabilities.
    logits: Tensor  # [L, N, K], of the predictor's `leaves`.
    features: Tensor | None = None  # [N, D], if they were asked for.


class Predictor(nn.Module):
    """A model that averages the probabilities of one or more members.

    Calling it takes pixels [N, C, H, W] in [0, 1] to the log of the mean probability [N, K], with gradients for the
    pixels. It is always in evaluation mode, and can be a member of another.

    Args:
        members: A module from pixels to logits [N, K], or several. They are copied, so yours stay as they are.
        readout: How their outputs become probabilities. By default, the mean of their softmax.

    Example:
        ```python
        ensemble = Predictor([first_model, second_model])
        probabilities = ensemble(pixels).exp()
        ```
    """

    def __init__(self, members: nn.Module | Iterable[nn.Module], readout: Readout | None = None) -> None:
        super().__init__()
        self.members = members if isinstance(members, Members) else _copy_members(members)
        self.readout = readout or SoftmaxMean()
        self._backbone = shared_backbone(self.members)  # If they are all heads on one, it runs once for them all.
        self.scores: dict[str, Score | FeatureScore] = {}  # Beyond those of the readout.
        self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> "Predictor":
        """Stay in evaluation mode: nothing may switch on the members' dropout or move their BatchNorm statistics."""
        return super().train(False)

    @property
    def frozen_backbone(self) -> FrozenBackbone | None:
        """The backbone whose features it takes in place of pixels, if any. Features have no mirror image."""
        return None if self.members.mirrors else self._backbone

    def forward(self, pixels: Tensor) -> Tensor:
        """Return the log-probabilities [N, K] of pixels [N, C, H, W] in [0, 1]."""
        may_not_fit = pixels.requires_grad and self.members.passes > 1 and not self._backbone
        run = CheckpointingRunner(pixels.device) if may_not_fit else run_at_once
        return self.readout(torch.cat([self.members(self._inputs(view), run) for view in self._views(pixels)]))

    def predict(self, pixels: Tensor) -> Prediction:
        """Predict the classes of images, and score the uncertainty of each.

        Args:
            pixels: Images [N, C, H, W] in [0, 1], not normalised.

        Returns:
            An object with `log_probs` [N, K], and `uncertainties`, a dict of scores [N] by name.

        Example:
            ```python
            prediction = predictor.predict(pixels)
            least_sure = prediction.uncertainties["entropy"].argmax()
            ```
        """
        return self.read_out(self.run_members(pixels, with_features=self.needs_features))

    @property
    def needs_features(self) -> bool:
        """Whether any of its scores reads features as well as logits."""
        return any(
            isinstance(score, FeatureScore) or getattr(score, "needs_features", False) for score in self.scores.values()
        )

    @property
    def custom_scores(self) -> dict[str, Any]:
        """Those of its scores that a `_target_` names."""
        return {name: score for name, score in self.scores.items() if isinstance(score, CustomScore)}

    @property
    def passes(self) -> int:
        """The forward passes that one image takes."""
        if self._backbone:
            passes = 1
        elif any(isinstance(member, Predictor) for member in self.members):
            passes = sum(member.passes if isinstance(member, Predictor) else 1 for member in self.members)
        else:
            passes = self.members.passes
        return 2 * passes if self.members.mirrors else passes

    def run_members(
        self, pixels: Tensor, run: ModuleRunner = run_at_once, with_features: bool = False
    ) -> MemberOutputs:
        """Compute all that `read_out` needs. A mirror image's outputs count as those of further members."""
        views = [self._inputs(view, run) for view in self._views(pixels)]
        tap = FeatureTap(run) if with_features and not self._backbone else None
        by_view = [self._run_view(view, tap or run) for view in views]
        outputs = torch.cat([view_outputs for view_outputs, _ in by_view])
        logits = torch.cat([view_logits for _, view_logits in by_view])
        if not with_features:
            return MemberOutputs(outputs, logits)
        return MemberOutputs(outputs, logits, tap.features if tap else views[0])  # A frozen backbone gave features.

    def _run_view(self, inputs: Tensor, run: ModuleRunner) -> tuple[Tensor, Tensor]:
        """Return the members' outputs [M, N, ·] and the leaves' logits [L, N, K], for one view of the images."""
        if not any(isinstance(member, Predictor) for member in self.members):
            outputs = self.members(inputs, run)
            return outputs, self.readout.logits(outputs.float())
        votes = []
        logits = []
        for member in self.members:
            if isinstance(member, Predictor):
                nested = member.run_members(inputs, run)
                votes.append(member.readout(nested.outputs)[None])
                logits.append(nested.logits)
            else:
                outputs = move_members_first(run(member, inputs))
                votes.append(outputs)
                logits.append(outputs)
        return torch.cat(votes), torch.cat(logits)

    def read_out(self, outputs: MemberOutputs) -> Prediction:
        """Pool the members' outputs into a prediction, with the readout's uncertainties and every added score."""
        prediction = self.readout.predict(outputs.outputs)
        scores = {name: _compute_score(name, score, outputs) for name, score in self.scores.items()}
        return replace(prediction, uncertainties=prediction.uncertainties | scores)

    def mirroring(self) -> "Predictor":
        """Return a predictor that shares all with this one, and averages each image with its mirror image."""
        return self.scored_by({}, self.members.mirroring())

    def calibrated(self, calibrator: nn.Module) -> "Predictor":
        """Return a predictor that shares these members, with this calibrator in place of any other."""
        readout = copy.deepcopy(self.readout)
        readout.calibrator = calibrator
        predictor = Predictor(self.members, readout)
        predictor.scores = self.custom_scores  # They read no calibrated value, and cannot be made again from a name.
        return predictor

    def scored_by(self, scores: Mapping[str, Score | FeatureScore], members: Members | None = None) -> "Predictor":
        """Return a predictor with these scores added. It shares the readout, and the members unless given others."""
        predictor = Predictor(self.members if members is None else members, self.readout)
        predictor.scores = {**self.scores, **scores}
        return predictor

    def leaves(self) -> Iterator[tuple[nn.Module, Readout]]:
        """Yield each member with the readout of its outputs. One that is itself a predictor gives its own members."""
        for member in self.members:
            if isinstance(member, Predictor):
                yield from member.leaves()
            else:
                yield member, self.readout

    def _inputs(self, pixels: Tensor, run: ModuleRunner = run_at_once) -> Tensor:
        """Return what the members take: pixels, or a frozen backbone's features [N, D], which may also be given."""
        return run(self._backbone, pixels) if self._backbone and not are_features(pixels) else pixels

    def _views(self, pixels: Tensor) -> list[Tensor]:
        """Return the images, and their mirror images too if the predictor averages over both."""
        return [pixels, pixels.flip(-1)] if self.members.mirrors else [pixels]


def _copy_members(models: nn.Module | Iterable[nn.Module]) -> Members:
    """Copy one model, or several. An `nn.Sequential` counts as one."""
    is_several = isinstance(models, Iterable) and not isinstance(models, nn.Sequential)
    # Each is copied as it comes, since a generator may load other weights into one module.
    copies = [_copy_member(model) for model in (models if is_several else [models])]  # type: ignore[union-attr]
    if not copies:
        raise UserError(_NEEDS_MODULES)
    return Members(copies)


def _copy_member(model: object) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise UserError(_NEEDS_MODULES)
    return copy_model(model)


def _compute_score(name: str, score: Score | FeatureScore, outputs: MemberOutputs) -> Tensor:
    """Return the uncertainty [N] that `score` gives. Refuse a score of logits that gives another shape, or NaN."""
    _, logits, features = outputs
    if isinstance(score, FeatureScore):
        assert features is not None
        return score.score(logits, features)
    values = score(logits, features) if isinstance(score, CustomScore) else score(logits.clone())
    if getattr(values, "shape", None) != logits.shape[1:2]:
        raise UserError(
            f"the score {name} must take logits {list(logits.shape)} to [N], and gave {describe_value(values)}"
        )
    values = torch.as_tensor(values).float()
    if not torch.compiler.is_compiling() and values.isnan().any() and logits.isfinite().all():
        raise UserError(f"the score {name} gave NaN")
    return values
