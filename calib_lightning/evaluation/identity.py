"""Telling whether stored records are of this very model and these very images."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from calib_lightning.base import digest, log
from calib_lightning.data import Images, Splits, to_unit
from calib_lightning.evaluation.conditions import EvaluationSet
from calib_lightning.models import fingerprint_model, fingerprint_outputs, fingerprints_agree, shared_backbone
from calib_lightning.predictors import Members, Predictor
from calib_lightning.runs import CLEAN, IdentityRecord, Record, Records

_RECHECKED_IMAGES = 16  # How many images of an old record are predicted again, to see if it is this model's.
# By the record's precision, the mean gap in those images' probabilities that rounding can explain.
_ROUNDING_GAP = {"32-true": 0.002, "bf16-mixed": 0.03}


def function_digest(
    model: nn.Module, weights: str, records: Records, test: Images, recorded_as: Callable[[str], str] = str
) -> str:
    """Return a digest of what the model computes, since the same weights can run through other code.

    It is `weights`, their own digest, if the model behaves as the first with those weights did in this run, and
    otherwise a digest of its behaviour too. `recorded_as` takes `weights` to the digest that records are kept under.
    """
    shape = test.preprocessing.shape
    if frozen := shared_backbone([model]):
        current = fingerprint_outputs(model(frozen.fixed_features(shape)).detach())
    else:
        current = fingerprint_model(model, shape, test.device)
    with records.updating_identity() as identity:
        # The first stays empty until a model reproduces the records of these weights.
        behaviours = identity.behaviours.setdefault(weights, [[]])
        if not any(fingerprints_agree(current, stored) for stored in behaviours):
            if not behaviours[0] and _reproduces_records(model, recorded_as(weights), records, test):
                behaviours[0] = current
            else:
                behaviours.append(current)
        index = next(index for index, stored in enumerate(behaviours) if fingerprints_agree(current, stored))
    return weights if index == 0 else digest(weights, behaviours[index])


def switch_to_test_set(records: Records, splits: Splits) -> None:
    """Make the records of these test and holdout images the current ones. Those of other images are kept."""
    test_set = digest(splits.test_content, splits.holdout.fingerprint, splits.holdout.contents)
    had_results = bool(records.predictors())
    with records.updating_identity() as identity:
        if identity.first_test_set is None:
            first_records = _FirstRecords(records.path)
            stored = (first_records.find(predictor, CLEAN) for predictor in first_records.predictors())
            if all(_is_record_of(record, splits.test) for record in stored if record):
                identity.first_test_set = test_set
        if had_results and test_set != (identity.test_set or identity.first_test_set):
            log.warning("the test images differ from last time's: those results are kept, and come back with them")
        identity.test_set, identity.test_content = test_set, splits.test_content


def identify_by_content(eval_sets: Sequence[EvaluationSet], records: Records) -> list[EvaluationSet]:
    """Return the sets, with other `inputs` for any whose files have changed under the same names and sizes."""
    identified = []
    with records.updating_identity() as identity:
        for eval_set in eval_sets:
            if eval_set.content:
                first_content = identity.contents.setdefault(eval_set.inputs, eval_set.content)
                if eval_set.content != first_content:
                    eval_set = replace(eval_set, inputs=digest(eval_set.inputs, eval_set.content))
            identified.append(eval_set)
    return identified


class _FirstRecords(Records):
    """The records of a run's first test set, whichever test set is current."""

    def identity(self) -> IdentityRecord:
        return IdentityRecord()


@torch.no_grad()
def _reproduces_records(model: nn.Module, recorded_as: str, records: Records, test: Images) -> bool:
    """Tell whether the model gives the clean answers stored under this digest. It does if there are none to compare.

    Format 1 stored no behaviour, but those answers say as much.
    """
    stored = (records.find(variant, CLEAN) for variant in records.variants() if variant.digest == recorded_as)
    record = next(stored, None)
    if record is None or not _is_record_of(record, test):
        return True
    pixels = to_unit(replace(test, rows=record.ids[:_RECHECKED_IMAGES]).at_once())
    predictor = model if isinstance(model, Predictor) else Predictor(Members([model]))
    probabilities = predictor(pixels).exp().cpu().numpy()
    gap = np.abs(probabilities - np.exp(record.log_probs[:_RECHECKED_IMAGES])).max(axis=1).mean()
    return bool(gap <= _ROUNDING_GAP[record.notes.get("precision", "bf16-mixed")])


def _is_record_of(record: Record, test: Images) -> bool:
    """Tell whether the record was made from images of this test set's source, read in the same way."""
    return record.ids.max() < len(test.source.labels) and replace(test, rows=record.ids).fingerprint == record.inputs
