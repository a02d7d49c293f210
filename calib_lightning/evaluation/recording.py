"""The one evaluation, which the command line, `evaluate` and `audit` all call."""

from collections.abc import Sequence
from dataclasses import replace

from calib_lightning.base import distributed
from calib_lightning.evaluation.attacked import record_attacks
from calib_lightning.evaluation.identity import by_content
from calib_lightning.evaluation.inference import count_passes
from calib_lightning.evaluation.plan import NamedPredictor, Plan
from calib_lightning.evaluation.shifted import record_sets
from calib_lightning.runs import Records

_PASSES_THAT_REPAY_COMPILING = 3e6


def record(predictors: Sequence[NamedPredictor], plan: Plan, records: Records) -> None:
    """Adds to `records` each predictor's outputs under every condition of the plan that they lack."""
    scored = [replace(each, predictor=each.predictor.scored_by(plan.scores)) for each in predictors]
    eval_sets = distributed.rank_zero_first(lambda: by_content(plan.eval_sets, records))
    records.describe_images({e.condition: e.attributes and replace(e.attributes, inputs=e.inputs) for e in eval_sets})
    record_sets(scored, eval_sets, records, replace(plan.inference, compiles=_compiles(scored, plan)))
    record_attacks([each for each in scored if each.adapt is None], plan, records)


def _compiles(predictors: Sequence[NamedPredictor], plan: Plan) -> bool:
    """By the whole plan and not by what is left of it, so that a stop changes no result. Its gain is known for CPUs."""
    if plan.compiles != "auto":
        return plan.compiles
    passes = sum(each.size for each in plan.eval_sets) * count_passes(each.predictor for each in predictors)
    return plan.test.device.type == "cpu" and passes >= _PASSES_THAT_REPAY_COMPILING * distributed.size()
