"""Members that are seeded draws from a SWAG posterior, each with BatchNorm statistics of its own."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from torch import Tensor, nn

from calib_lightning.base.copying import load_tensors
from calib_lightning.models.folding import find_folds, fold
from calib_lightning.models.network import Network, in_network
from calib_lightning.posteriors.gaussian import LowRankGaussian
from calib_lightning.predictors.members import Members, Offloader, with_weights
from calib_lightning.runtime.console import progress

Statistics = dict[str, Tensor]


@dataclass(frozen=True)
class Draws:
    network: nn.Module  # It supplies the weights that the posterior does not cover.
    posterior: LowRankGaussian  # Its names start from the network's backbone.
    scale: float
    diagonal_scale: float | None
    seeds: list[int]

    def members(
        self, offloader: Offloader, title: str, batchnorm: list[Statistics] | Callable[[nn.Module], Statistics]
    ) -> "Drawn":
        """`batchnorm` is each member's statistics, or else the way to find them."""
        network, members, found = self.network, [], []
        assert isinstance(network, Network)
        # A user's own code may use a layer in ways that no trace shows. A convolution that is shared stays shared.
        possible = {} if network.kind == "custom" else find_folds(with_weights(network, {}))
        folds = {first: then for first, then in possible.items() if f"{first}.weight" in self.posterior.layout}
        template = fold(with_weights(network, {}), folds)
        draws = self.posterior.samples(self.scale, self.seeds, self.diagonal_scale, network.mean.device)
        for index, weights in enumerate(progress(draws, title, total=len(self.seeds), unit="member")):
            member = with_weights(network, {in_network(name): value for name, value in weights.items()})
            found.append(batchnorm(member) if callable(batchnorm) else batchnorm[index])
            load_tensors(member, found[-1], strict=False)
            members.append(offloader.place(fold(member, folds), template))
        return Drawn(members, self, found)


class Drawn(Members):
    """Members that keep their posterior and seeds, which a bundle stores in place of their weights."""

    def __init__(self, members: Iterable[nn.Module], draws: Draws, batchnorm: list[Statistics]) -> None:
        super().__init__(members)
        self.draws, self.batchnorm = draws, batchnorm
