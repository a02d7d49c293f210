"""The Predictor, and the readout that averages its members' probabilities."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


@dataclass(frozen=True)
class Prediction:
    log_probs: Tensor  # [N, K]
    uncertainties: dict[str, Tensor]  # Each [N], higher when less sure. One that a method lacks is absent.


class SoftmaxMean(nn.Module):
    """Members' logits [M, N, K] → the log of their mean probability [N, K], then through a calibrator."""

    def __init__(self, calibrator: nn.Module | None = None) -> None:
        super().__init__()
        self.calibrator = calibrator or nn.Identity()

    def forward(self, outputs: Tensor) -> Tensor:
        # In log space throughout: a softmax followed by a log saturates, and its gradient vanishes.
        return self.calibrator(outputs.float().log_softmax(-1).logsumexp(0) - math.log(len(outputs)))

    def predict(self, outputs: Tensor) -> Prediction:
        log_probs = self(outputs)
        probs, predicted = log_probs.exp(), log_probs.argmax(-1, keepdim=True)
        uncertainties = {
            # The sum over the other classes stays exact where 1 − confidence would round to zero.
            "one_minus_confidence": probs.scatter(-1, predicted, 0).sum(-1),
            "entropy": _entropy(probs),
        }
        if len(outputs) > 1:  # These two describe the members, so a calibrator does not change them.
            members = outputs.float().softmax(-1)
            uncertainties["mutual_information"] = (_entropy(members.mean(0)) - _entropy(members).mean(0)).clamp(min=0)
            uncertainties["spread"] = members.std(0, correction=0).gather(-1, predicted)[:, 0]
        return Prediction(log_probs, uncertainties)


def _entropy(probs: Tensor) -> Tensor:
    return torch.special.entr(probs).sum(-1)


class Predictor(nn.Module):
    """Pixels [N, C, H, W] in [0, 1] → the log of the mean probability [N, K]."""

    def __init__(self, members: Iterable[nn.Module], readout: SoftmaxMean | None = None) -> None:
        super().__init__()
        self.members = members if isinstance(members, nn.ModuleList) else nn.ModuleList(members)
        self.readout = readout or SoftmaxMean()
        self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> "Predictor":
        """Members are fixed: nothing may switch on their dropout or move their BatchNorm statistics."""
        return super().train(False)

    def forward(self, pixels: Tensor) -> Tensor:
        if pixels.requires_grad and len(self.members) > 1:
            # Each member runs again in the backward pass, so only one member's activations are ever held.
            outputs = [
                checkpoint(member, pixels, use_reentrant=False, preserve_rng_state=False) for member in self.members
            ]
        else:
            outputs = [member(pixels) for member in self.members]
        return self.readout(torch.stack(outputs))

    def calibrated(self, calibrator: nn.Module) -> "Predictor":
        """A predictor that shares these members."""
        return Predictor(self.members, SoftmaxMean(calibrator))
