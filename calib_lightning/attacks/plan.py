"""`attack=`: which attacks to run, at which budgets, under which threat models."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from calib_lightning.attacks.attack import Attack, Budget
from calib_lightning.attacks.auto_pgd import AutoPgd
from calib_lightning.attacks.autoattack import AutoAttack
from calib_lightning.attacks.carlini_wagner import CarliniWagner
from calib_lightning.attacks.gradient import Confidence, Fgsm, Pgd, PgdL2
from calib_lightning.base import OneOrMore, Selection, UserPath

Threat = Literal["white_box", "transfer", "one_member", "fresh_draws"]
_AnyAttack = Annotated[
    Fgsm | Pgd | PgdL2 | AutoPgd | Confidence | CarliniWagner | AutoAttack, Field(discriminator="kind")
]


@dataclass(frozen=True)
class PlannedAttack:
    """One attack at one budget."""

    name: str  # Its value in the column `attack`.
    attack: Attack
    budget: float
    images: int  # How many of the test images it is made on.


class AttackSettings(Selection):
    """The settings under `attack`: each selected attack's own, and those that apply to them all."""

    __pydantic_extra__: dict[str, _AnyAttack]

    budgets: OneOrMore[Budget] | None
    limit: PositiveInt | Literal["auto"] | None
    threats: OneOrMore[Threat]
    transfer_from: UserPath | None
    batch_size: PositiveInt
    seed: NonNegativeInt

    def chosen(self, available: int) -> list[PlannedAttack]:
        """Plan each attack at each budget once, on at most the `available` images.

        Where selections overlap, the one with more images wins.
        """
        shared_limit = None if self.limit == "auto" else self.limit
        plans: dict[tuple[str, int, float], PlannedAttack] = {}
        for attack in self.__pydantic_extra__.values():
            images = min(shared_limit or attack.limit or available, available)
            for budget in self.budgets or attack.budgets:
                attack.check(budget)
                key = attack.kind, attack.iterations, budget
                if key not in plans or images > plans[key].images:
                    plans[key] = PlannedAttack(attack.kind, attack, budget, images)
        return [plans[key] for key in sorted(plans)]
