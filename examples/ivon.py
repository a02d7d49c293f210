"""IVON (Shen et al. 2024), as a method with a posterior of its own.

calib method=custom method._target_=examples.ivon.IVON optimizer.lr=0.2 +method.sample_size=50000 method.members=10
"""

import torch
from torch import Tensor, nn

from calib_lightning import Classifier

MOMENTUM = 0.9  # β₁


class IVON(Classifier):
    """Learns a Gaussian N(m, σ²) over the weights, where σ² = 1 / (λ (h + δ)), by Newton-like steps.

    λ is `sample_size`, about the number of training images, and δ is `decay`. The Hessian's diagonal h starts at
    `hessian`, and forgets at the rate 1 − `memory`. The network holds m between steps.
    """

    def __init__(
        self,
        network: nn.Module,
        sample_size: float = 50_000,
        hessian: float = 0.5,
        decay: float = 2e-4,
        memory: float = 0.9999,
    ) -> None:
        super().__init__(network)
        self.sample_size = sample_size
        self.decay = decay
        self.memory = memory
        self.automatic_optimization = False
        count = sum(weight.numel() for weight in self.weights().values())
        self.register_buffer("hessian", hessian * torch.ones(count))  # Buffers are saved with the checkpoint.
        self.register_buffer("momentum", torch.zeros(count))

    def weights(self) -> dict[str, Tensor]:
        return {name: weight for name, weight in self.named_parameters() if weight.requires_grad}

    def variance(self) -> Tensor:
        return 1 / (self.sample_size * (self.hessian + self.decay))

    def by_name(self, vector: Tensor) -> dict[str, Tensor]:
        parts = vector.split([weight.numel() for weight in self.weights().values()])
        return {
            name: part.view(weight.shape) for (name, weight), part in zip(self.weights().items(), parts, strict=True)
        }

    def sample(self, seed: int) -> dict[str, Tensor]:
        mean = torch.cat([weight.flatten() for weight in self.weights().values()])
        noise = torch.randn(len(mean), generator=torch.Generator().manual_seed(seed)).to(mean)
        return self.by_name(mean + self.variance().sqrt() * noise)

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        optimizer = self.optimizers()
        optimizer.zero_grad()
        mean = torch.cat([weight.detach().flatten() for weight in self.weights().values()])
        noise = self.variance().sqrt() * torch.randn_like(mean)
        self.load_state_dict(self.by_name(mean + noise), strict=False)
        loss = self.training_loss(batch)
        self.manual_backward(loss)
        gradient = torch.cat([weight.grad.flatten() for weight in self.weights().values()])

        change = (1 - self.memory) * (gradient * noise / self.variance() - self.hessian)  # ĥ = ĝ (θ − m) / σ²
        self.hessian += change + change.square() / (2 * (self.hessian + self.decay))  # The last term keeps h + δ > 0.
        self.momentum.lerp_(gradient, 1 - MOMENTUM)
        direction = self.momentum / (1 - MOMENTUM ** (self.global_step + 1)) + self.decay * mean
        rate = optimizer.param_groups[0]["lr"]  # The optimiser only carries the schedule: with no gradient, it is idle.
        self.load_state_dict(self.by_name(mean - rate * direction / (self.hessian + self.decay)), strict=False)
        optimizer.zero_grad()
        optimizer.step()
        return loss
