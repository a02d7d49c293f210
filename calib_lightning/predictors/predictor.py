"""The Predictor."""

import copy
from collections.abc import Iterable, Iterator

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from calib_lightning.predictors.members import Members
from calib_lightning.predictors.readouts import Prediction, Readout, SoftmaxMean


def _recomputed(member: nn.Module, pixels: Tensor) -> Tensor:
    """The member runs again in the backward pass, so only one member's activations are ever held."""
    return checkpoint(member, pixels, use_reentrant=False, preserve_rng_state=False)


class Predictor(nn.Module):
    """Pixels [N, C, H, W] in [0, 1] → the log of the mean probability [N, K]. It can be a member of another."""

    def __init__(self, members: Iterable[nn.Module], readout: Readout | None = None) -> None:
        super().__init__()
        self.members = members if isinstance(members, Members) else Members(members)
        self.readout = readout or SoftmaxMean()
        self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> "Predictor":
        """Members are fixed: nothing may switch on their dropout or move their BatchNorm statistics."""
        return super().train(False)

    def forward(self, pixels: Tensor) -> Tensor:
        if pixels.requires_grad and self.members.passes > 1:
            return self.readout(self.members(pixels, _recomputed))
        return self.readout(self.members(pixels))

    @property
    def passes(self) -> int:
        """Through a network, for each image."""
        inner = [member.passes for member in self.members if isinstance(member, Predictor)]
        return sum(inner) or self.members.passes

    def predict(self, pixels: Tensor) -> Prediction:
        return self.readout.predict(self.members(pixels))

    def calibrated(self, calibrator: nn.Module) -> "Predictor":
        """A predictor that shares these members."""
        readout = copy.deepcopy(self.readout)
        readout.calibrator = calibrator
        return Predictor(self.members, readout)

    def leaves(self) -> Iterator[tuple[nn.Module, Readout]]:
        """Each member with the readout of its outputs. One that is itself a predictor gives its own members."""
        for member in self.members:
            yield from member.leaves() if isinstance(member, Predictor) else [(member, self.readout)]
