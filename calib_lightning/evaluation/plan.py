"""What an evaluation is given: the predictors, and all that they are tested under."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from calib_lightning.attacks import AttackSettings, PlannedAttack
from calib_lightning.contracts import Score
from calib_lightning.data import Images
from calib_lightning.evaluation.attacker import TransferSource
from calib_lightning.evaluation.conditions import EvaluationSet
from calib_lightning.evaluation.inference import InferenceSettings
from calib_lightning.predictors import Predictor
from calib_lightning.runs import Condition, PredictorInfo


@dataclass(frozen=True)
class Fold:
    """One fold of a cross-validated predictor: its images, and the model that was trained without them."""

    held_out: Images
    predictor: Predictor
    redraw: Callable[[], Predictor] | None = None


@dataclass(frozen=True)
class NamedPredictor:
    """A predictor, with what its records say about it."""

    info: PredictorInfo
    predictor: Predictor
    redraw: Callable[[], Predictor] | None = None  # Other members from the same posterior, if it has one.
    # If it adapts: the predictor that answers on a set of test images, and what was changed for them.
    adapt: Callable[[EvaluationSet], tuple[Predictor, str]] | None = None
    folds: Sequence[Fold] = ()  # If it is the mean of their models.

    def of_fold(self, number: int) -> "NamedPredictor":
        """Return one fold's model, under this one's name and with its scores."""
        fold = self.folds[number]
        return NamedPredictor(self.info, fold.predictor.scored_by(self.predictor.scores), fold.redraw)

    def answers_on(self, condition: Condition) -> bool:
        """Tell whether it is tested under this condition.

        One that adapts is not tested on the splits, since it backs no guarantee, and is not adapted to outliers alone.
        """
        return self.adapt is None or not (condition.is_split or condition.is_outlier)


@dataclass(frozen=True)
class EvaluationPlan:
    """The shifts, attacks and scores that predictors are tested with, and how they are run."""

    test: Images
    eval_sets: Sequence[EvaluationSet]  # The clean one first.
    attacks: Sequence[PlannedAttack]
    attack_settings: AttackSettings  # Those that all attacks share: threat models, batch size and seed.
    inference: InferenceSettings
    scores: Mapping[str, Score] = field(default_factory=dict)  # Beyond each predictor's own.
    transfer_source: TransferSource | None = None  # What transfer attacks are made on.
    compiles: bool | Literal["auto"] = False  # Whether members are compiled, for the `eval_sets` only.

    def distinct_attacks(self) -> list[PlannedAttack]:
        """Return the attacks that need a search of their own. One search of a minimising attack serves all budgets."""
        searches = {
            (planned.name, planned.attack.iterations, None if planned.attack.minimises else planned.budget): planned
            for planned in self.attacks
        }
        return list(searches.values())
