"""The one evaluation, which the command line, `evaluate` and `audit` all call."""

from collections.abc import Sequence
from dataclasses import replace

from calib_lightning.base import distributed
from calib_lightning.evaluation.attacked import record_attacks
from calib_lightning.evaluation.identity import identify_by_content
from calib_lightning.evaluation.inference import count_passes
from calib_lightning.evaluation.plan import EvaluationPlan, NamedPredictor
from calib_lightning.evaluation.shifted import record_sets
from calib_lightning.evaluation.sources import store_sources
from calib_lightning.runs import Records

_PASSES_THAT_REPAY_COMPILING = 3e6  # Forward passes of one image, for each rank.


def record_plan(predictors: Sequence[NamedPredictor], plan: EvaluationPlan, records: Records) -> None:
    """Add to `records` each predictor's outputs under every condition of the plan that they lack."""
    scored = [replace(entry, predictor=entry.predictor.scored_by(plan.scores)) for entry in predictors]
    eval_sets = distributed.rank_zero_first(lambda: identify_by_content(plan.eval_sets, records))
    attributes = {
        eval_set.condition: replace(eval_set.attributes, inputs=eval_set.inputs) if eval_set.attributes else None
        for eval_set in eval_sets
    }
    records.describe_images(attributes)
    store_sources(eval_sets, records)
    record_sets(scored, eval_sets, records, replace(plan.inference, compiles=_should_compile(scored, plan)))
    record_attacks([entry for entry in scored if entry.adapt is None], plan, records)


def _should_compile(predictors: Sequence[NamedPredictor], plan: EvaluationPlan) -> bool:
    """Decide whether to compile the members. `auto` does so for long work on a CPU, where the gain is known.

    It goes by the whole plan and not by what is left of it, so that a stop changes no result.
    """
    if plan.compiles != "auto":
        return plan.compiles
    images = sum(eval_set.size for eval_set in plan.eval_sets)
    passes = images * count_passes(entry.predictor for entry in predictors)
    return plan.test.device.type == "cpu" and passes >= _PASSES_THAT_REPAY_COMPILING * distributed.size()
