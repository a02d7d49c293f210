"""Making attacked images for a set, a batch at a time."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from calib_lightning.attacks import AttackResult, AttackSettings, PlannedAttack, counting_queries
from calib_lightning.base import PerSampleRNG, derive_seed, digest, fit_batch_size, halve_batch_after
from calib_lightning.data import Images, OrderedLoader
from calib_lightning.models import fingerprint_images
from calib_lightning.predictors import ChunkedModel, Predictor, activation_bytes


@dataclass(frozen=True)
class TransferSource:
    """A predictor that attacks are made on, with the digest that identifies it."""

    digest: str
    predictor: Predictor


@dataclass
class Attacker:
    """A maker of attacked images, which keeps those that another threat model or budget will ask for again."""

    settings: AttackSettings
    # By the source's digest, the recipe and the digest of the images' ids.
    _made: dict[tuple[str, str, str], AttackResult] = field(default_factory=dict)

    def craft(self, planned: PlannedAttack, source: TransferSource, images: Images) -> AttackResult:
        """Attack the images on `source`, or reuse the result if that has been done.

        The result is on the CPU. A minimising attack's candidates may lie beyond the budget.
        """
        recipe = self.recipe(planned)
        self._made = {key: result for key, result in self._made.items() if key[1] == recipe}  # Drop other recipes'.
        key = source.digest, recipe, digest(images.rows)
        if key not in self._made:
            self._made[key] = self._craft(planned, source.predictor, images)
        return self._made[key]

    def recipe(self, planned: PlannedAttack) -> str:
        """Return a digest of the settings that decide the attacked images. A minimising attack's omits the budget."""
        budget = None if planned.attack.minimises else planned.budget
        settings = planned.attack.model_dump(exclude={"budgets", "limit"})
        return digest(settings, budget, self.settings.seed, self.settings.batch_size)

    def keep_only(self, source: TransferSource | None) -> None:
        """Forget all attacked images except those that were made on `source`."""
        self._made = {key: result for key, result in self._made.items() if source and key[0] == source.digest}

    def _craft(self, planned: PlannedAttack, predictor: Predictor, images: Images) -> AttackResult:
        """Attack the images a batch at a time, and join the results on the CPU."""
        batch_size = min(self.settings.batch_size, len(images))
        member, _ = next(predictor.leaves())
        bytes_per_image = activation_bytes(member, fingerprint_images(images.preprocessing.shape, images.device)[0])
        model = ChunkedModel(predictor, fit_batch_size(batch_size, bytes_per_image, images.device))
        ids = torch.from_numpy(images.rows).to(images.device).split(batch_size)
        parts = []
        with counting_queries(predictor, planned.attack.kind, len(images) * planned.attack.iterations):
            for (pixels, labels), batch_ids in zip(OrderedLoader(images, batch_size), ids, strict=True):
                for result in self._craft_batch(planned, model, pixels, labels, batch_ids):
                    parts.append([tensor.cpu() for tensor in (result.zero_gradient, *result.candidates)])
        zero_gradient, *candidates = map(torch.cat, zip(*parts, strict=True))
        return AttackResult(candidates, zero_gradient)

    def _craft_batch(
        self, planned: PlannedAttack, model: ChunkedModel, pixels: Tensor, labels: Tensor, ids: Tensor
    ) -> list[AttackResult]:
        """Attack the batch in the model's pieces, which are halved for good if memory runs out.

        Images that affect each other stay one batch to the attack, so that its result does not depend on the memory.
        """
        attack = planned.attack
        seed = derive_seed(self.settings.seed, "attack")
        while True:
            size = len(pixels) if attack.couples_images else model.size
            pieces = (slice(start, start + size) for start in range(0, len(pixels), size))
            try:
                return [
                    attack.craft(model, pixels[rows], labels[rows], planned.budget, PerSampleRNG(seed, ids[rows]))
                    for rows in pieces
                ]
            except RuntimeError as error:
                model.size = halve_batch_after(model.size, error)
