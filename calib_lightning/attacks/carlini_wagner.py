"""Carlini and Wagner's search for the smallest L2 perturbation."""

import math
from typing import ClassVar, Literal

import foolbox
import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from calib_lightning.attacks.attack import Attack, AttackResult, Norm, distance
from calib_lightning.base import PerSampleRNG

_BISECTIONS = 14


class _QueryRecorder(nn.Module):
    """Passes the search's queries on, and keeps the first and the closest wrongly classified one for each image.

    foolbox keeps only those that are wrong by the whole margin. A model average or a high temperature may never be that
    sure, and would look robust for it.
    """

    def __init__(self, model: nn.Module, clean: Tensor, labels: Tensor) -> None:
        super().__init__()
        self.model, self.clean, self.labels = model, clean, labels
        self.closest, self.distance = clean.clone(), clean.new_full(labels.shape, math.inf)
        self.first = clean.clone()  # It lies straight uphill, where later ones may have wandered.
        self.zero_gradient = torch.ones_like(labels, dtype=torch.bool)

    def forward(self, pixels: Tensor) -> Tensor:
        query = pixels.clone()  # Its gradient is the model's alone, without that of the distance.
        query.register_hook(self._see_gradient)
        logits = self.model(query)
        self._keep(pixels, logits)
        return logits

    @torch.no_grad()
    def retreat(self, attacked: Tensor) -> None:
        """Bisect the line from `attacked` back to the clean images.

        Adam's first step moves every pixel by the whole rate, and overshoots a boundary that is nearer than that. Left
        there, no image would seem to fall within a small budget.
        """
        share = torch.full_like(self.clean[:, :1, :1, :1], 0.5)
        for step in range(2, _BISECTIONS + 2):
            pixels = self.clean.lerp(attacked, share)
            wrong = self._keep(pixels, self.model(pixels))
            share += torch.where(wrong, -1, 1).view_as(share) * 0.5**step

    @torch.no_grad()
    def _keep(self, pixels: Tensor, logits: Tensor) -> Tensor:
        """Returns which are wrongly classified."""
        distances, wrong = distance(pixels, self.clean, "l2"), logits.argmax(1) != self.labels
        self.first = torch.where((wrong & self.distance.isinf())[:, None, None, None], pixels, self.first)
        better = wrong & (distances < self.distance)
        self.closest = torch.where(better[:, None, None, None], pixels, self.closest)
        self.distance = torch.where(better, distances, self.distance)
        return wrong

    def _see_gradient(self, gradient: Tensor) -> None:
        self.zero_gradient &= (gradient == 0).flatten(1).all(1)


class CarliniWagner(Attack):
    kind: Literal["cw"]
    steps: PositiveInt
    searches: PositiveInt
    learning_rate: PositiveFloat
    confidence: NonNegativeFloat
    initial_constant: PositiveFloat

    norm: ClassVar[Norm] = "l2"
    minimises: ClassVar[bool] = True

    @property
    def iterations(self) -> int:
        return self.steps * self.searches

    def _craft(
        self, model: nn.Module, pixels: Tensor, labels: Tensor, budget: float, rng: PerSampleRNG
    ) -> AttackResult:
        """The closest wrong image comes first. Where the search fails, a candidate is the clean image."""
        recorder = _QueryRecorder(model, pixels, labels).eval()
        search = foolbox.attacks.L2CarliniWagnerAttack(
            binary_search_steps=self.searches,
            steps=self.steps,
            stepsize=self.learning_rate,
            confidence=self.confidence,
            initial_const=self.initial_constant,
        )
        wrapped = foolbox.PyTorchModel(recorder, bounds=(0, 1), device=pixels.device)
        confident = search.run(wrapped, pixels, foolbox.criteria.Misclassification(labels)).detach()
        failed = (confident == 0).flatten(1).all(1)  # foolbox then gives a black image, and would call it a success.
        confident = torch.where(failed[:, None, None, None], pixels, confident)
        for attacked in (recorder.first, recorder.closest, confident):
            recorder.retreat(attacked)
        # An image that is already wrong by the margin has no gradient either, and needs none.
        return AttackResult([recorder.closest, confident], recorder.zero_gradient & recorder.distance.isinf())
