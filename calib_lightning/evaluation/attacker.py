"""Making attacked images for a set, a batch at a time."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from calib_lightning.attacks import AttackResult, AttackSettings, Planned, counting_queries
from calib_lightning.base import PerSampleRNG, derive_seed, digest, fitting_batch, halved
from calib_lightning.data import Images, OrderedLoader
from calib_lightning.models import fixed_images
from calib_lightning.predictors import InPieces, Predictor, activation_bytes


@dataclass(frozen=True)
class TransferSource:
    """A predictor that attacks are made on."""

    digest: str
    predictor: Predictor


@dataclass
class Attacker:
    """Makes attacked images, and keeps those that another threat model or budget will ask for again."""

    settings: AttackSettings
    _made: dict[tuple[str, str, str], AttackResult] = field(default_factory=dict)

    def craft(self, plan: Planned, source: TransferSource, images: Images) -> AttackResult:
        """On the CPU. A minimising attack's candidates may lie beyond the budget."""
        key = source.digest, self.recipe(plan), digest(images.rows)
        self._made = {known: found for known, found in self._made.items() if known[1] == key[1]}
        if key not in self._made:
            self._made[key] = self._craft(plan, source.predictor, images)
        return self._made[key]

    def recipe(self, plan: Planned) -> str:
        budget = None if plan.attack.minimises else plan.budget
        settings = plan.attack.model_dump(exclude={"budgets", "limit"})
        return digest(settings, budget, self.settings.seed, self.settings.batch_size)

    def keep_only(self, source: TransferSource | None) -> None:
        self._made = {key: found for key, found in self._made.items() if source and key[0] == source.digest}

    def _craft(self, plan: Planned, predictor: Predictor, images: Images) -> AttackResult:
        batch_size, parts = min(self.settings.batch_size, len(images)), []
        member, _ = next(predictor.leaves())
        bytes_per_image = activation_bytes(member, fixed_images(images.preprocessing.shape, images.device)[0])
        model = InPieces(predictor, fitting_batch(batch_size, bytes_per_image, images.device))
        ids = torch.from_numpy(images.rows).to(images.device).split(batch_size)
        with counting_queries(predictor, plan.attack.kind, len(images) * plan.attack.iterations):
            for (pixels, labels), batch_ids in zip(OrderedLoader(images, batch_size), ids, strict=True):
                for found in self._craft_batch(plan, model, pixels, labels, batch_ids):
                    parts.append([tensor.cpu() for tensor in (found.zero_gradient, *found.candidates)])
        zero_gradient, *candidates = map(torch.cat, zip(*parts, strict=True))
        return AttackResult(candidates, zero_gradient)

    def _craft_batch(
        self, plan: Planned, model: InPieces, pixels: Tensor, labels: Tensor, ids: Tensor
    ) -> list[AttackResult]:
        """Attacks the batch in the model's pieces, which are halved for good if memory runs out.

        Images that affect each other stay one batch to the attack, so that its result does not depend on the memory.
        """
        attack, seed = plan.attack, derive_seed(self.settings.seed, "attack")
        while True:
            size = len(pixels) if attack.couples_images else model.size
            pieces = (slice(start, start + size) for start in range(0, len(pixels), size))
            try:
                return [
                    attack.craft(model, pixels[rows], labels[rows], plan.budget, PerSampleRNG(seed, ids[rows]))
                    for rows in pieces
                ]
            except RuntimeError as error:
                model.size = halved(model.size, error)
