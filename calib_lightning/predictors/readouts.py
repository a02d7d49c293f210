"""From members' raw outputs to a prediction and its uncertainties. All is in log space, where nothing saturates."""

import math
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from calib_lightning.contracts import Score

Evidence = Literal["exp", "softplus"]
_SOFTPLUS_TAIL = -20.0  # The z below which log softplus(z) is taken to be linear in z.


def entropy(probs: Tensor) -> Tensor:
    """Return H(p) = −Σₖ pₖ log pₖ over the last axis, in nats."""
    return torch.special.entr(probs).sum(-1)


def mutual_information(logits: Tensor) -> Tensor:
    """Return H(meanₘ pₘ) − meanₘ H(pₘ), [N], where pₘ is the softmax of member m's logits [M, N, K]."""
    probs = logits.softmax(-1)
    return (entropy(probs.mean(0)) - entropy(probs).mean(0)).clamp(min=0)


def energy(logits: Tensor) -> Tensor:
    """Return −log Σₖ exp(zₖ) of logits z [M, N, K], as the mean over members (Liu et al. 2020)."""
    return -logits.logsumexp(-1).mean(0)


def max_logit(logits: Tensor) -> Tensor:
    """Return −maxₖ zₖ of the members' mean logits z (Hendrycks et al. 2022)."""
    return -logits.mean(0).amax(-1)


def max_logit_pnorm(logits: Tensor, p: int) -> Tensor:
    """Return −max(z − z̄) / ‖z − z̄‖ₚ of the members' mean logits z (Cattelan and Silva 2024)."""
    centred = logits.mean(0) - logits.mean((0, 2))[:, None]
    return -centred.amax(-1) / torch.linalg.vector_norm(centred, p, -1).clamp(min=1e-12)


# The scores that are recorded only if they are asked for.
LOGIT_SCORES: dict[str, Score] = {"energy": energy, "max_logit": max_logit}
# The uncertainties that are recorded for every predictor that has them.
ALWAYS_RECORDED_SCORES = ("one_minus_confidence", "entropy", "mutual_information", "spread", "vacuity")


@dataclass(frozen=True)
class Prediction:
    """A predictor's answers for N images."""

    log_probs: Tensor  # [N, K]
    uncertainties: dict[str, Tensor]  # Each [N], higher when less sure. One that a method lacks is absent.
    per_class: dict[str, Tensor] = field(default_factory=dict)  # Each [N, K], for the uncertainties of each class.


class Readout(nn.Module):
    """The rule that pools members' outputs [M, N, ·] into log-probabilities [N, K], and then calibrates them."""

    def __init__(self) -> None:
        super().__init__()
        self.calibrator: nn.Module = nn.Identity()

    def logits(self, outputs: Tensor) -> Tensor:
        """Turn each member's outputs […, N, ·] into logits […, N, K], whose softmax is its probabilities."""
        raise NotImplementedError

    def own_uncertainties(self, outputs: Tensor) -> dict[str, Tensor]:
        """Return the uncertainties that the probabilities do not show, each [N] or [N, K]. No calibrator moves them."""
        raise NotImplementedError

    def forward(self, outputs: Tensor) -> Tensor:
        """Return the calibrated log of the members' mean probability, [N, K]."""
        member_log_probs = self.logits(outputs.float()).log_softmax(-1)
        return self.calibrator(member_log_probs.logsumexp(0) - math.log(len(outputs)))

    def predict(self, outputs: Tensor) -> Prediction:
        """Return the log-probabilities and uncertainties. One that each class has is read at the predicted class."""
        log_probs = self(outputs)
        readout_uncertainties = self.own_uncertainties(outputs.float())
        probs = log_probs.exp()
        predicted = log_probs.argmax(-1, keepdim=True)
        per_class = {name: values for name, values in readout_uncertainties.items() if values.ndim == 2}
        uncertainties = {
            # The sum over the other classes stays exact where 1 − confidence would round to zero.
            "one_minus_confidence": probs.scatter(-1, predicted, 0).sum(-1),
            "entropy": entropy(probs),
            **readout_uncertainties,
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
    """A readout of evidence e, for the concentrations α = e + 1 of one member's Dirichlet (Sensoy et al. 2018)."""

    def __init__(self, evidence: Evidence) -> None:
        super().__init__()
        self.evidence = evidence

    def log_evidence(self, outputs: Tensor) -> Tensor:
        """Return log e, where the evidence e is exp(z) or softplus(z) of the outputs z."""
        if self.evidence == "exp":
            return outputs
        # Far below zero the softplus is eᶻ, which would underflow.
        clamped = outputs.clamp(min=_SOFTPLUS_TAIL)
        return functional.softplus(clamped).log() + (outputs - clamped)

    def log_alpha(self, outputs: Tensor) -> Tensor:
        """Return log α = log(e + 1), the log of the Dirichlet's concentrations."""
        # log(eᶻ + 1) is the softplus itself, so exponential evidence never overflows.
        return functional.softplus(outputs) if self.evidence == "exp" else functional.softplus(outputs).log1p()

    def own_uncertainties(self, outputs: Tensor) -> dict[str, Tensor]:
        """Return the vacuity K / Σₖ αₖ."""
        log_alpha = self.log_alpha(outputs)
        return {"vacuity": (math.log(log_alpha.shape[-1]) - log_alpha.logsumexp(-1)).exp().mean(0)}


class Dirichlet(_Evidential):
    """One Dirichlet over all K classes, with probabilities α / S and vacuity K / S, where S = Σα."""

    def logits(self, outputs: Tensor) -> Tensor:
        return self.log_alpha(outputs)


class OneVsRest(_Evidential):
    """K pairs of outputs (no, yes), each a Dirichlet with vacuity 2 / S. The yes-probabilities are normalised."""

    def log_alpha(self, outputs: Tensor) -> Tensor:
        """Return the log-concentrations […, K, 2] of outputs […, 2K]."""
        return super().log_alpha(outputs.unflatten(-1, (-1, 2)))

    def logits(self, outputs: Tensor) -> Tensor:
        # Centred for saliency's sake: most answers are no, so any feature tends to speak against any one class.
        log_yes = self.log_alpha(outputs).log_softmax(-1)[..., 1]
        return log_yes - log_yes.mean(-1, keepdim=True)
