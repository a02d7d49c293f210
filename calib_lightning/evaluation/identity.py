"""Whether stored records are of this very function and these very images."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from calib_lightning.base import digest, log
from calib_lightning.data import Images, Splits, to_unit
from calib_lightning.evaluation.conditions import EvaluationSet
from calib_lightning.models import agree, behaviour, behaviour_in, shared_backbone
from calib_lightning.predictors import Members, Predictor
from calib_lightning.runs import CLEAN, Identity, Record, Records

_TRIED_AGAIN = 16  # Images of an old record.
_MEAN_GAP = {"32-true": 0.002, "bf16-mixed": 0.03}  # That rounding can make in their confidence.


def function_digest(
    model: nn.Module, weights: str, records: Records, test: Images, recorded_as: Callable[[str], str] = str
) -> str:
    """The digest of its `weights` if the model behaves as the first with those did here, and otherwise another.

    `recorded_as` takes that digest to the one that its records are kept under.
    """
    shape, frozen = test.preprocessing.shape, shared_backbone([model])
    now = behaviour_in(model(frozen.fixed_features(shape)).detach()) if frozen else behaviour(model, shape, test.device)
    with records.updating_identity() as identity:
        known = identity.behaviours.setdefault(weights, [[]])  # The first is empty until a model gives its records.
        if not any(agree(now, each) for each in known):
            if not known[0] and _gives_its_records(model, recorded_as(weights), records, test):
                known[0] = now
            else:
                known.append(now)
        place = next(place for place, each in enumerate(known) if agree(now, each))
    return digest(weights, known[place]) if place else weights


@torch.no_grad()
def _gives_its_records(model: nn.Module, recorded_as: str, records: Records, test: Images) -> bool:
    """Format 1 stored no behaviour, but its answers to the clean images say as much."""
    stored = (records.find(each, CLEAN) for each in records.variants() if each.digest == recorded_as)
    if (record := next(stored, None)) is None or not _is_of(record, test):
        return True
    pixels = to_unit(replace(test, rows=record.ids[:_TRIED_AGAIN]).at_once())
    now = (model if isinstance(model, Predictor) else Predictor(Members([model])))(pixels).exp().cpu().numpy()
    gap = np.abs(now - np.exp(record.log_probs[:_TRIED_AGAIN])).max(axis=1).mean()
    return bool(gap <= _MEAN_GAP[record.notes.get("precision", "bf16-mixed")])


def _is_of(record: Record, test: Images) -> bool:
    return record.ids.max() < len(test.source.labels) and replace(test, rows=record.ids).fingerprint == record.inputs


def turn_to_test_set(records: Records, splits: Splits) -> None:
    """Makes the records of these test and holdout images the current ones."""
    test_set = digest(splits.test_content, splits.holdout.fingerprint, splits.holdout.contents)
    had_results = bool(records.predictors())
    with records.updating_identity() as identity:
        if identity.first_test_set is None:
            first = _FirstRecords(records.path)
            stored = (first.find(each, CLEAN) for each in first.predictors())
            if all(_is_of(each, splits.test) for each in stored if each):
                identity.first_test_set = test_set
        if had_results and test_set != (identity.test_set or identity.first_test_set):
            log.warning("the test images differ from last time's: those results are kept, and come back with them")
        identity.test_set, identity.test_content = test_set, splits.test_content


class _FirstRecords(Records):
    """Those of the first test set, whichever is current."""

    def identity(self) -> Identity:
        return Identity()


def by_content(eval_sets: Sequence[EvaluationSet], records: Records) -> list[EvaluationSet]:
    """A set whose files have changed under the same names and sizes gets other `inputs`."""
    with records.updating_identity() as identity:
        first = [each.content and identity.contents.setdefault(each.inputs, each.content) for each in eval_sets]
    return [
        each if each.content == known else replace(each, inputs=digest(each.inputs, each.content))
        for each, known in zip(eval_sets, first, strict=True)
    ]
