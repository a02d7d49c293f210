"""From members' raw outputs to a prediction and its uncertainties. All is in log space, where nothing saturates."""

import math
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from calib_lightning.contracts import Score

Evidence = Literal["exp", "softplus"]
_SOFTPLUS_TAIL = -20.0


def entropy(probs: Tensor) -> Tensor:
    return torch.special.entr(probs).sum(-1)


def mutual_information(logits: Tensor) -> Tensor:
    """The entropy of the mean probability, less the members' mean entropy."""
    members = logits.softmax(-1)
    return (entropy(members.mean(0)) - entropy(members).mean(0)).clamp(min=0)


def energy(logits: Tensor) -> Tensor:
    """−log Σ exp(logit), as the mean over members (Liu et al. 2020)."""
    return -logits.logsumexp(-1).mean(0)


def max_logit(logits: Tensor) -> Tensor:
    """Minus the largest of the members' mean logits (Hendrycks et al. 2022)."""
    return -logits.mean(0).amax(-1)


def max_logit_pnorm(logits: Tensor, p: int) -> Tensor:
    """−max(z − z̄) / ‖z − z̄‖ₚ of the members' mean logits z (Cattelan and Silva 2024)."""
    centred = logits.mean(0) - logits.mean((0, 2))[:, None]
    return -centred.amax(-1) / torch.linalg.vector_norm(centred, p, -1).clamp(min=1e-12)


LOGIT_SCORES: dict[str, Score] = {"energy": energy, "max_logit": max_logit}  # Recorded if they are asked for.
ALWAYS_RECORDED = ("one_minus_confidence", "entropy", "mutual_information", "spread", "vacuity")  # Where they exist.


@dataclass(frozen=True)
class Prediction:
    """A predictor's answers for N images."""

    log_probs: Tensor  # [N, K]
    uncertainties: dict[str, Tensor]  # Each [N], higher when less sure. One that a method lacks is absent.
    per_class: dict[str, Tensor] = field(default_factory=dict)  # Each [N, K], for those that every class has.


class Readout(nn.Module):
    """Members' outputs [M, N, ·] → log-probabilities [N, K], through a calibrator."""

    def __init__(self) -> None:
        super().__init__()
        self.calibrator: nn.Module = nn.Identity()

    def logits(self, outputs: Tensor) -> Tensor:
        """One member's outputs [N, ·] → scores [N, K] whose softmax is its probabilities."""
        raise NotImplementedError

    def own_uncertainties(self, outputs: Tensor) -> dict[str, Tensor]:
        """Those that the probabilities do not show, each [N] or [N, K]. A calibrator leaves them as they are."""
        raise NotImplementedError

    def forward(self, outputs: Tensor) -> Tensor:
        members = self.logits(outputs.float()).log_softmax(-1)
        return self.calibrator(members.logsumexp(0) - math.log(len(outputs)))

    def predict(self, outputs: Tensor) -> Prediction:
        log_probs, own = self(outputs), self.own_uncertainties(outputs.float())
        probs, predicted = log_probs.exp(), log_probs.argmax(-1, keepdim=True)
        per_class = {name: values for name, values in own.items() if values.ndim == 2}
        uncertainties = {
            # The sum over the other classes stays exact where 1 − confidence would round to zero.
            "one_minus_confidence": probs.scatter(-1, predicted, 0).sum(-1),
            "entropy": entropy(probs),
            **own,
            **{name: values.gather(-1, predicted)[:, 0] for name, values in per_class.items()},
        }
        return Prediction(log_probs, uncertainties, per_class)


class SoftmaxMean(Readout):
    """The mean of the members' probabilities."""

    def logits(self, outputs: Tensor) -> Tensor:
        return outputs

    def own_uncertainties(self, outputs: Tensor) -> dict[str, Tensor]:
        if len(outputs) == 1:
            return {}
        return {"mutual_information": mutual_information(outputs), "spread": outputs.softmax(-1).std(0, correction=0)}


class _Evidential(Readout):
    """One member, whose outputs are evidence e for the concentrations α = e + 1 of a Dirichlet (Sensoy et al. 2018)."""

    def __init__(self, evidence: Evidence) -> None:
        super().__init__()
        self.evidence = evidence

    def log_evidence(self, outputs: Tensor) -> Tensor:
        if self.evidence == "exp":
            return outputs
        # Far below zero the softplus is eᶻ, which would underflow.
        above = outputs.clamp(min=_SOFTPLUS_TAIL)
        return functional.softplus(above).log() + (outputs - above)

    def log_alpha(self, outputs: Tensor) -> Tensor:
        # log(eᶻ + 1) is the softplus itself, so exponential evidence never overflows.
        return functional.softplus(outputs) if self.evidence == "exp" else functional.softplus(outputs).log1p()

    def own_uncertainties(self, outputs: Tensor) -> dict[str, Tensor]:
        log_alpha = self.log_alpha(outputs)
        return {"vacuity": (math.log(log_alpha.shape[-1]) - log_alpha.logsumexp(-1)).exp().mean(0)}


class Dirichlet(_Evidential):
    """p = α / S and vacuity K / S, where S = Σα."""

    def logits(self, outputs: Tensor) -> Tensor:
        return self.log_alpha(outputs)


class OneVsRest(_Evidential):
    """K pairs of outputs (no, yes), each a Dirichlet with vacuity 2 / S. The yes-probabilities are normalised."""

    def log_alpha(self, outputs: Tensor) -> Tensor:
        """[…, 2K] → […, K, 2]."""
        return super().log_alpha(outputs.unflatten(-1, (-1, 2)))

    def logits(self, outputs: Tensor) -> Tensor:
        # Centred for saliency's sake: most answers are no, so any feature tends to speak against any one class.
        log_yes = self.log_alpha(outputs).log_softmax(-1)[..., 1]
        return log_yes - log_yes.mean(-1, keepdim=True)
