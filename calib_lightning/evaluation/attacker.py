"""Making attacked images for a set, a batch at a time."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from calib_lightning.attacks.attack import AttackResult
from calib_lightning.attacks.plan import AttackSettings, Planned
from calib_lightning.attacks.progress import counting_queries
from calib_lightning.base.hashing import derive_seed, digest
from calib_lightning.base.rng import PerSampleRNG
from calib_lightning.data.images import Images
from calib_lightning.data.loaders import OrderedLoader
from calib_lightning.models.behaviour import fixed_images
from calib_lightning.predictors.activations import InPieces, activation_bytes
from calib_lightning.predictors.predictor import Predictor
from calib_lightning.runtime.batching import fitting_batch, halved


@dataclass(frozen=True)
class Source:
    """A predictor that attacks are made on."""

    digest: str
    predictor: Predictor


@dataclass
class Attacker:
    """Makes attacked images, and keeps those that another threat model or budget will ask for again."""

    settings: AttackSettings
    _made: dict[tuple[str, str, str], AttackResult] = field(default_factory=dict)

    def craft(self, plan: Planned, source: Source, images: Images) -> AttackResult:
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

    def keep_only(self, source: Source | None) -> None:
        self._made = {key: found for key, found in self._made.items() if source and key[0] == source.digest}

    def _craft(self, plan: Planned, predictor: Predictor, images: Images) -> AttackResult:
        attack, seed = plan.attack, derive_seed(self.settings.seed, "attack")
        batch_size, parts = min(self.settings.batch_size, len(images)), []
        member, _ = next(predictor.leaves())
        bytes_per_image = activation_bytes(member, fixed_images(images.preprocessing.shape, images.device)[0])
        at_once = fitting_batch(batch_size, bytes_per_image, images.device)

        def attacked(pixels: Tensor, labels: Tensor, ids: Tensor) -> list[AttackResult]:
            """Images that affect each other stay one batch to the attack, and only the model sees it in pieces."""
            model = InPieces(predictor, at_once)
            pieces = (each.split(batch_size if attack.couples_images else at_once) for each in (pixels, labels, ids))
            return [
                attack.craft(model, piece, piece_labels, plan.budget, PerSampleRNG(seed, piece_ids))
                for piece, piece_labels, piece_ids in zip(*pieces, strict=True)
            ]

        ids = torch.from_numpy(images.rows).to(images.device).split(batch_size)
        with counting_queries(predictor, attack.kind, len(images) * attack.iterations):
            for (pixels, labels), batch_ids in zip(OrderedLoader(images, batch_size), ids, strict=True):
                results = None
                while results is None:
                    try:
                        results = attacked(pixels, labels, batch_ids)
                    except RuntimeError as error:
                        at_once = halved(at_once, error)
                parts += [[tensor.cpu() for tensor in (each.zero_gradient, *each.candidates)] for each in results]
        zero_gradient, *candidates = map(torch.cat, zip(*parts, strict=True))
        return AttackResult(candidates, zero_gradient)
