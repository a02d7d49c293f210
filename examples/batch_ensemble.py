"""BatchEnsemble (Wen et al. 2020), as a method with members of its own.

calib method=custom method._target_=examples.batch_ensemble.BatchEnsemble +method.size=4
"""

import torch
from torch import Tensor, nn

from calib_lightning import Classifier


class RankOne(nn.Module):
    """A layer whose weight W all members share. Member m uses W ∘ sₘrₘᵀ, by scaling the inputs and the outputs."""

    def __init__(self, layer: nn.Conv2d | nn.Linear, size: int) -> None:
        super().__init__()
        self.layer = layer
        inputs, outputs = layer.weight.shape[1] * getattr(layer, "groups", 1), layer.weight.shape[0]
        self.r = nn.Parameter(1 + 0.5 * torch.randn(size, inputs))
        self.s = nn.Parameter(1 + 0.5 * torch.randn(size, outputs))

    @property
    def weight(self) -> Tensor:
        """Some models ask a layer's weight for its dtype."""
        return self.layer.weight

    def forward(self, features: Tensor) -> Tensor:
        """The batch holds the first member's images, then the second's, and so on."""
        return self.scaled(self.layer(self.scaled(features, self.r)), self.s)

    def scaled(self, features: Tensor, factors: Tensor) -> Tensor:
        shape = [len(features)] + [1] * (features.ndim - 1)
        shape[1 if isinstance(self.layer, nn.Conv2d) else -1] = -1
        return features * factors.repeat_interleave(len(features) // len(factors), 0).view(shape)


class BatchEnsemble(Classifier):
    """`size` members in one network, each of which learns from every image."""

    def __init__(self, network: nn.Module, size: int = 4) -> None:
        super().__init__(network)
        self.size = size
        for name, layer in list(network.named_modules()):
            if isinstance(layer, nn.Conv2d | nn.Linear):
                network.set_submodule(name, RankOne(layer, size))

    def member_logits(self, pixels: Tensor) -> Tensor:
        """[M, N, K]. Evaluation averages their probabilities, and records how much they disagree."""
        return self.network(torch.cat([pixels] * self.size)).float().unflatten(0, (self.size, -1))

    def forward(self, pixels: Tensor) -> Tensor:
        return self.member_logits(pixels).log_softmax(-1).logsumexp(0)

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        pixels, labels = batch
        return self.loss(self.member_logits(pixels).flatten(0, 1), labels.repeat(self.size))
