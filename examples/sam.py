"""Sharpness-aware minimisation (Foret et al. 2021), as a method with manual optimisation.

calib method=custom method._target_=examples.sam.SAM +method.rho=0.05
"""

import torch
from torch import Tensor, nn

from calib_lightning import Classifier


class SAM(Classifier):
    """Steps with the gradient at the worst point within a distance `rho` of the weights."""

    def __init__(self, network: nn.Module, rho: float = 0.05) -> None:
        super().__init__(network)
        self.rho = rho
        self.automatic_optimization = False

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        optimizer = self.optimizers()
        optimizer.zero_grad()
        # Both passes must see the same dropout and augmentation, so the first leaves the generator where it was.
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            loss = self.training_loss(batch)
        self.manual_backward(loss)

        # The weights come back from the climb, and BatchNorm's statistics should not count the second pass.
        before = {name: tensor.clone() for name, tensor in self.state_dict().items()}
        self.climb()
        optimizer.zero_grad()
        self.manual_backward(worst := self.training_loss(batch))
        self.load_state_dict(before)

        optimizer.step()
        self.log("sharpness", worst - loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    @torch.no_grad()
    def climb(self) -> None:
        weights = [weight for weight in self.parameters() if weight.grad is not None]
        norm = nn.utils.get_total_norm([weight.grad for weight in weights])
        for weight in weights:
            weight.add_(weight.grad * self.rho / (norm + 1e-12))
        torch.clear_autocast_cache()  # In mixed precision, it holds copies of the weights from before the climb.
