"""The standard AutoAttack of Croce and Hein 2020, in the L∞ norm. It needs the `autoattack` extra."""

import importlib.util
from typing import Literal

import torch
from torch import Tensor, nn

from calib_lightning.attacks.attack import Attack, AttackResult
from calib_lightning.base import PerSampleRNG, UserError


class AutoAttack(Attack):
    """The standard suite of APGD, targeted APGD, targeted FAB and the Square attack."""

    kind: Literal["autoattack"]

    @property
    def iterations(self) -> int:
        return 100  # The steps of each of its gradient attacks.

    def check(self, budget: float) -> None:
        super().check(budget)
        if importlib.util.find_spec("pyautoattack") is None:
            raise UserError("attack=autoattack needs an extra: pip install pyautoattack")

    def _craft(
        self, model: nn.Module, pixels: Tensor, labels: Tensor, budget: float, rng: PerSampleRNG
    ) -> AttackResult:
        import pyautoattack

        classes = model(pixels[:1]).shape[1]
        suite = pyautoattack.AutoAttack(model, eps=budget, device=pixels.device, seed=int(rng.integers(2**30)[0]))
        # It aims at the nine likeliest wrong classes, and its targeted loss needs four classes.
        suite.apgd_targeted.n_target_classes = suite.fab.n_target_classes = min(9, classes - 1)
        if classes < 4:
            suite.attacks_to_run.remove("apgd-t")
        with torch.random.fork_rng(devices=[pixels.device] if pixels.is_cuda else []):
            attacked, _ = suite.run_standard_evaluation(pixels, labels, batch_size=len(pixels))
        # Its Square attack needs no gradient.
        return AttackResult([attacked], torch.zeros_like(labels, dtype=torch.bool))
