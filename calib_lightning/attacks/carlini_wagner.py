"""Carlini and Wagner's search for the smallest L2 perturbation."""

import math
from typing import ClassVar, Literal

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from calib_lightning.attacks.attack import Attack, AttackResult, Norm, perturbation_size
from calib_lightning.base import PerSampleRNG

_BISECTIONS = 14  # The halvings of the line from an attacked image back to the clean one.


class _QueryRecorder(nn.Module):
    """A wrapper of the model that keeps, for each image, the first and the closest query that was misclassified.

    foolbox keeps only those that are wrong by the whole margin. A model average or a high temperature may never be that
    sure, and would look robust for it.
    """

    def __init__(self, model: nn.Module, clean: Tensor, labels: Tensor) -> None:
        super().__init__()
        self.model = model
        self.clean = clean
        self.labels = labels
        self.closest = clean.clone()
        self.closest_distance = clean.new_full(labels.shape, math.inf)  # Infinite until a query is misclassified.
        self.first = clean.clone()  # It lies straight uphill, where later ones may have wandered.
        self.zero_gradient = torch.ones_like(labels, dtype=torch.bool)

    def forward(self, pixels: Tensor) -> Tensor:
        query = pixels.clone()  # Its gradient is the model's alone, without that of the distance.
        query.register_hook(self._record_gradient)
        logits = self.model(query)
        self._record_query(pixels, logits)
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
            wrong = self._record_query(pixels, self.model(pixels))
            share += torch.where(wrong, -1, 1).view_as(share) * 0.5**step

    @torch.no_grad()
    def _record_query(self, pixels: Tensor, logits: Tensor) -> Tensor:
        """Update `first` and `closest` with this query, and return which of its images are misclassified, [N]."""
        distances = perturbation_size(pixels, self.clean, "l2")
        wrong = logits.argmax(1) != self.labels
        is_first = wrong & self.closest_distance.isinf()
        self.first = torch.where(is_first[:, None, None, None], pixels, self.first)
        is_closer = wrong & (distances < self.closest_distance)
        self.closest = torch.where(is_closer[:, None, None, None], pixels, self.closest)
        self.closest_distance = torch.where(is_closer, distances, self.closest_distance)
        return wrong

    def _record_gradient(self, gradient: Tensor) -> None:
        """Leave `zero_gradient` true only for the images whose gradient is zero once again."""
        self.zero_gradient &= (gradient == 0).flatten(1).all(1)


class CarliniWagner(Attack):
    """The Carlini–Wagner L2 attack: `searches` rounds of a binary search for its constant, each of `steps` steps."""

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
        """Return two candidates: the closest misclassified image, then the closest that is wrong by the whole margin.

        Where the search fails, a candidate is the clean image.
        """
        import foolbox  # It is slow to import, and settings need none of it.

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
        return AttackResult([recorder.closest, confident], recorder.zero_gradient & recorder.closest_distance.isinf())
