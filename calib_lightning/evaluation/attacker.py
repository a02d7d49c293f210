"""Making attacked images for a set, a batch at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from calib_lightning._console import progress
from calib_lightning._hashing import derive_seed, digest
from calib_lightning.attacks.attack import Crafted
from calib_lightning.attacks.plan import AttackSettings, Planned
from calib_lightning.corruptions.chance import Chance
from calib_lightning.data.images import Images, to_unit
from calib_lightning.predictors.predictor import Predictor


@dataclass(frozen=True)
class Source:
    """A predictor that attacks are made on."""

    digest: str
    predictor: Predictor


@dataclass
class Attacker:
    """Makes attacked images, and keeps those that another threat model or budget will ask for again."""

    settings: AttackSettings
    _made: dict[tuple[str, str, int], Crafted] = field(default_factory=dict)

    def craft(self, plan: Planned, source: Source, images: Images) -> Crafted:
        """On the CPU. A minimising attack's candidates may lie beyond the budget."""
        key = source.digest, self.recipe(plan), len(images)
        self._made = {known: crafted for known, crafted in self._made.items() if known[1] == key[1]}
        if key not in self._made:
            self._made[key] = self._craft(plan, source.predictor, images)
        return self._made[key]

    def recipe(self, plan: Planned) -> str:
        budget = None if plan.attack.minimises else plan.budget
        settings = plan.attack.model_dump(exclude={"budgets", "limit"})
        return digest(settings, budget, self.settings.seed, self.settings.batch_size)

    def forget(self, sources: Sequence[Source]) -> None:
        gone = {source.digest for source in sources}
        self._made = {key: crafted for key, crafted in self._made.items() if key[0] not in gone}

    def _craft(self, plan: Planned, predictor: Predictor, images: Images) -> Crafted:
        size, seed = self.settings.batch_size, derive_seed(self.settings.seed, "attack")
        labels, ids = (
            torch.from_numpy(column).to(images.device).split(size) for column in (images.labels, images.rows)
        )
        total = len(images) * plan.attack.iterations
        with (
            progress(None, plan.attack.kind, total=total, unit="step", unit_scale=True, leave=False) as bar,
            predictor.register_forward_hook(lambda _, inputs, __: bar.update(len(inputs[0])) and None),
        ):
            parts = []
            for pixels, batch_labels, batch_ids in zip(images.batches(size), labels, ids, strict=True):
                crafted = plan.attack.craft(
                    predictor, to_unit(pixels), batch_labels, plan.budget, Chance(seed, batch_ids)
                )
                parts.append([tensor.cpu() for tensor in (crafted.zero_gradient, *crafted.candidates)])
        zero_gradient, *candidates = map(torch.cat, zip(*parts, strict=True))
        return Crafted(candidates, zero_gradient)
