"""What an evaluation is given: the predictors, and all that they are tested under."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from calib_lightning.attacks.plan import AttackSettings, Planned
from calib_lightning.contracts import Score
from calib_lightning.data.images import Images
from calib_lightning.evaluation.attacker import Source
from calib_lightning.evaluation.conditions import EvaluationSet
from calib_lightning.evaluation.inference import InferenceSettings
from calib_lightning.predictors.predictor import Predictor
from calib_lightning.store.predictors import PredictorInfo


@dataclass(frozen=True)
class NamedPredictor:
    """A predictor, with what its records say about it."""

    info: PredictorInfo
    predictor: Predictor
    redraw: Callable[[], Predictor] | None = None  # Other members from the same posterior, if it has one.


@dataclass(frozen=True)
class Plan:
    test: Images
    eval_sets: Sequence[EvaluationSet]  # The clean one first.
    attacks: Sequence[Planned]
    attack_settings: AttackSettings  # Those that all attacks share: threat models, batch size and seed.
    inference: InferenceSettings
    scores: Mapping[str, Score] = field(default_factory=dict)  # Beyond each predictor's own.
    transfer_source: Source | None = None  # What transfer attacks are made on.
