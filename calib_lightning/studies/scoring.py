"""`task=score file=F`: metrics and a report for predictions that were made elsewhere."""

import re
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
from scipy.special import entr

from calib_lightning.analysis import (
    CALIBRATORS_LOG_OF_ZERO,
    NO_DECISION_FROM_ANSWERS,
    AbstentionSettings,
    decisions_by_label,
)
from calib_lightning.base import (
    CalibratorName,
    Settings,
    UserError,
    UserPath,
    block_slices,
    derive_seed,
    digest,
    log,
    release_memory,
)
from calib_lightning.data import SplitPool, stratified_order
from calib_lightning.report import ReportSettings, publish_labels, publish_run
from calib_lightning.runs import (
    CLEAN,
    HOLDOUT,
    MEAN_LABEL,
    VALIDATION,
    Condition,
    Decision,
    DecisionSettings,
    ImageAttributes,
    PredictorInfo,
    Record,
    Records,
    ReportSubject,
    RunFolder,
    records_of_label,
    register_labels,
)
from calib_lightning.scoring import Predictions, ScoreSettings, read_predictions, read_several_labels
from calib_lightning.studies.command import Command, Outcome

_INFINITE_NLL_WARNING = "the NLL is infinite and is left out: {}. Save logits, or more digits"
# A predictor's description, its log-probabilities [N, K], and its calibrator's state.
_Variant = tuple[PredictorInfo, np.ndarray, dict[str, Any]]
_Splits = dict[Condition, np.ndarray]  # The rows of each part.


class _Request(Settings):
    file: UserPath
    labels: UserPath | None
    out: UserPath | None
    seed: int
    score: ScoreSettings
    abstention: AbstentionSettings
    decision: DecisionSettings
    report: ReportSettings


def run_score(command: Command) -> Outcome:
    """Read a file of predictions, and write their records and report."""
    request = command.own_settings(_Request)
    keys_to_fit = [key for key in command.typed if key.startswith(("score.calibrators", "abstention."))]
    if request.decision.promise:
        keys_to_fit.append(f"decision.{request.decision.promise[0]}")
    if keys_to_fit and not request.score.calibration:
        raise UserError(f"{keys_to_fit[0]} needs rows to be fitted on: set score.calibration, such as to 0.3")
    with ExitStack() as stack:  # The file's values are freed before the report.
        if request.score.several_labels:
            folder = _record_several_labels(request, stack, command.typed)
            publish_labels(folder, request.report, request.abstention.confidence)
        else:
            folder = _record_predictions(request, stack, command.typed)
            publish_run(folder, request.report, request.abstention)
    return Outcome(folder.path)


def refuse_deferring(typed: list[str]) -> None:
    """Refuse a setting for deferring or for sets, of which several labels have neither."""
    for key in typed:
        if key.startswith("abstention.") and key != "abstention.confidence":
            raise UserError(
                f"{key} is for one label, such as score.label=a. Several get cuts, as from decision.sensitivity=0.9"
            )


def _record_predictions(request: _Request, stack: ExitStack, typed: list[str]) -> RunFolder:
    """Write the predictions and their calibrated variants as records.

    Returns:
        Their run folder, which stays locked until the `stack` closes.
    """
    predictions = read_predictions(request.file, request.labels, request.score)
    log.info("%s", predictions.reading)
    decision = _checked_decision(request, predictions)
    pyarrow.default_memory_pool().release_unused()
    release_memory()

    splits = _split_rows(request, predictions.strata, predictions.groups)
    stored_inputs = _stored_digest(RunFolder(request.out), predictions) if request.out else None
    inputs = stored_inputs or digest(predictions.log_probs, predictions.labels)
    kinds = []
    if VALIDATION in splits:
        kinds = _calibrators_to_fit(request.score, predictions, "score.calibrators" in typed)
    variants = _variants(predictions, splits, inputs, kinds)

    folder = _claim_folder(request, stack, inputs)
    is_wrong = np.any([log_probs.argmax(axis=1) != predictions.labels for _, log_probs, _ in variants], axis=0)
    for condition, rows in splits.items():
        mistaken_ids = (
            {} if predictions.ids is None else {row: str(predictions.ids[row]) for row in rows[is_wrong[rows]].tolist()}
        )
        folder.records.keep_mistaken(condition, mistaken_ids, {})
    about = _subject(request, predictions.reading, predictions.classes, splits, decision)
    _save_records(folder.records, about, predictions, variants, splits, inputs)
    return folder


def _record_several_labels(request: _Request, stack: ExitStack, typed: list[str]) -> RunFolder:
    """Write records for each label, as `_record_predictions` does for one. One division of the rows serves all."""
    refuse_deferring(typed)
    labels = read_several_labels(request.file, request.labels, request.score)
    log.info("%s", labels.reading)
    names = list(labels.by_name)
    if MEAN_LABEL in names:
        raise UserError(f"{MEAN_LABEL!r} is the name of the labels' average: give them others with score.classes")
    decisions = decisions_by_label(request.decision, names)
    all_splits = _split_rows(request, labels.strata, labels.groups)
    splits = {name: _known_rows(all_splits, labels.by_name[name], decisions[name]) for name in names}
    # In float32, since machines differ in a logarithm's last bit.
    inputs = digest(
        names, [digest(label.log_probs.astype(np.float32), label.labels) for label in labels.by_name.values()]
    )

    folder = _claim_folder(request, stack, inputs)
    warnings = []
    for name, predictions in labels.by_name.items():
        kinds = request.score.calibrators if VALIDATION in all_splits else []
        if kinds and (predictions.impossible or np.ptp(predictions.labels[splits[name][VALIDATION]]) == 0):
            reason = "its NLL is infinite" if predictions.impossible else "its validation rows are all of one kind"
            warnings.append(f"{name}: no calibrator is fitted, since {reason}")
            kinds = []
        variants = _variants(predictions, splits[name], inputs, kinds)
        warnings += [f"{name}: {warning}" for variant, _, _ in variants for warning in variant.warnings]
        about = _subject(request, "", predictions.classes, splits[name], decisions[name])
        _save_records(records_of_label(folder.records, name), about, predictions, variants, splits[name], inputs)
    about = _subject(request, labels.reading, names, all_splits, DecisionSettings())
    folder.records.describe(replace(about, warnings=warnings))
    register_labels(folder.records, names)
    folder.records.register([PredictorInfo("model", inputs)], alone=True)
    return folder


def _split_rows(request: _Request, strata: np.ndarray, groups: np.ndarray | None) -> _Splits:
    """Return the test rows and, under `score.calibration`, the validation and holdout rows. No group is divided."""
    order = stratified_order(strata, derive_seed(request.seed, "score"))
    pool = SplitPool.of_rows(order, strata, groups, request.seed)
    parts = zip((CLEAN, VALIDATION, HOLDOUT), pool.set_aside(request.score.calibration, "score"), strict=True)
    return {condition: np.sort(rows) for condition, rows in parts if len(rows)}


def _known_rows(splits: _Splits, label: Predictions, decision: DecisionSettings) -> _Splits:
    """Return the splits without the rows that one of several labels leaves out. Refuse them if too few are left."""
    name = label.classes[1]
    known = {condition: rows[label.labels[rows] >= 0] for condition, rows in splits.items()}
    if not all(map(len, known.values())):
        raise UserError(
            f"only {np.sum(label.labels >= 0):,} rows have a 0 or 1 for {name!r}, which leaves none to test or to fit "
            "on: leave it out of score.label"
        )
    if decision.prevalence and np.ptp(label.labels[known.get(VALIDATION, known[CLEAN])]) == 0:
        raise UserError(
            f"decision.prevalence cannot move {name!r}, whose {'validation ' if VALIDATION in known else ''}rows are "
            "all of one kind: name only the other labels, as in decision.prevalence={NAME:0.02}"
        )
    return known


def _variants(predictions: Predictions, splits: _Splits, inputs: str, kinds: list[CalibratorName]) -> list[_Variant]:
    """Return the predictions as they came, and then after each of these calibrators."""
    warnings = list(predictions.warnings)
    if predictions.impossible:
        warnings.append(_INFINITE_NLL_WARNING.format(predictions.impossible))
    info = PredictorInfo("model", digest(inputs, splits[CLEAN]), warnings=warnings)
    calibrated = [_calibrated(info, kind, predictions, splits[VALIDATION]) for kind in kinds]
    return [(info, predictions.log_probs, {}), *calibrated]


def _claim_folder(request: _Request, stack: ExitStack, inputs: str) -> RunFolder:
    """Return the run folder for these `inputs`, locked until the `stack` closes."""
    stem = re.sub(r"[^A-Za-z0-9]+", "_", request.file.stem)
    folder = RunFolder(request.out or Path("outputs", f"score-{stem}-{inputs[:8]}").absolute())
    stack.enter_context(folder.claimed("task=score", inputs, request.model_dump(mode="json", exclude={"out"})))
    return folder


def _subject(
    request: _Request, reading: str, classes: list[str], splits: _Splits, decision: DecisionSettings
) -> ReportSubject:
    if kept := sum(len(rows) for condition, rows in splits.items() if condition != CLEAN):
        reading += f" {kept:,} rows are kept for fitting."
    title = f"Calibration of {request.file.name}"
    return ReportSubject(
        title, reading, classes, "score.calibration", decision=decision.model_dump(exclude_defaults=True)
    )


def _save_records(
    records: Records,
    about: ReportSubject,
    predictions: Predictions,
    variants: list[_Variant],
    splits: _Splits,
    inputs: str,
) -> None:
    """Store a record for each variant and split, with the groups and the calibrators, and make them current."""
    for variant, log_probs, _ in variants:
        for condition, rows in splits.items():
            split_log_probs = log_probs if len(rows) == len(log_probs) else log_probs[rows]
            records.save(variant, _make_record(condition, inputs, rows, split_log_probs, predictions.labels[rows]))
    groups = predictions.groups
    records.describe_images(
        {
            condition: None if groups is None else ImageAttributes(rows.tolist(), groups[rows].tolist())
            for condition, rows in splits.items()
        }
    )
    records.describe(about)
    records.write("calibrators", {variant.name: state for variant, _, state in variants if state})
    records.register([variant for variant, _, _ in variants], alone=True)


def _checked_decision(request: _Request, predictions: Predictions) -> DecisionSettings:
    """Return `decision.*`, whose positive class is by default `score.positive`. Refuse it if it does not fit."""
    settings = request.decision
    if predictions.log_probs.shape[1] == 1:
        if settings != DecisionSettings():
            raise UserError(NO_DECISION_FROM_ANSWERS)
        return settings
    if request.score.positive and not settings.positive and len(predictions.classes) == 2:
        settings = settings.model_copy(update={"positive": [predictions.classes[1]]})
    counts = np.bincount(predictions.labels, minlength=len(predictions.classes))
    Decision.of(settings, predictions.classes, counts / counts.sum())
    return settings


def _stored_digest(folder: RunFolder, predictions: Predictions) -> str | None:
    """Return the folder's digest of these predictions, or None if it holds others.

    The values are compared with a tolerance, since machines differ in a logarithm's last bit.
    """
    if not folder.has_something_to_lose() or folder.read_config().get("made_by") != "task=score":
        return None
    uncalibrated = [info for info in folder.records.predictors() if not info.calibrator]
    lookups = (folder.records.find(info, split) for info in uncalibrated for split in (CLEAN, VALIDATION, HOLDOUT))
    parts = [part for part in lookups if part]
    if sum(part.log_probs.size for part in parts) != predictions.log_probs.size:
        return None
    for part in parts:
        if (
            part.log_probs.shape[1] != predictions.log_probs.shape[1]
            or (part.labels != predictions.labels[part.ids]).any()
        ):
            return None
        if not np.allclose(part.log_probs, predictions.log_probs[part.ids], rtol=1e-12, atol=1e-12):
            return None
    return parts[0].inputs


def _calibrators_to_fit(settings: ScoreSettings, predictions: Predictions, are_typed: bool) -> list[CalibratorName]:
    """Return the chosen calibrators, or none if the predictions allow none. That is an error if they were typed."""
    if predictions.log_probs.shape[1] > 1 and not predictions.impossible:
        return settings.calibrators
    reason = predictions.impossible or "the file has only the answer's probability, not every class's"
    if settings.calibrators and are_typed:
        raise UserError(f"score.calibrators cannot be fitted: {reason}")
    log.info("No calibrator is fitted: %s.", reason)
    return []


def _calibrated(info: PredictorInfo, kind: CalibratorName, predictions: Predictions, rows: np.ndarray) -> _Variant:
    """Fit a calibrator on these `rows`, and return the variant that applies it to all rows."""
    # Imported only now: torch takes seconds, and most scoring does without it.
    import torch

    from calib_lightning.predictors import CALIBRATORS, Calibration

    log_probs = torch.from_numpy(np.nan_to_num(predictions.log_probs, neginf=CALIBRATORS_LOG_OF_ZERO))
    fitted = Calibration.fit(CALIBRATORS[kind], log_probs[rows], torch.from_numpy(predictions.labels[rows]))
    info = info.calibrated(kind, digest(info.digest, kind), fitted.metadata, fitted.warnings)
    state = {name: tensor.tolist() for name, tensor in fitted.module.state_dict().items()}
    return info, fitted.module.double()(log_probs).numpy(), state


def _make_record(
    condition: Condition, inputs: str, rows: np.ndarray, log_probs: np.ndarray, labels: np.ndarray
) -> Record:
    """Return the record of one split, with the uncertainty scores that its probabilities give."""
    # Rounded, so that ties in the file stay ties.
    scores = {"one_minus_confidence": 1 - np.exp(log_probs.max(axis=1)).round(14)}
    if log_probs.shape[1] > 1:
        # H = -Σ_k p_k log p_k, a block of rows at a time.
        scores["entropy"] = np.concatenate(
            [entr(np.exp(log_probs[block])).sum(1) for block in block_slices(*log_probs.shape)]
        )
    return Record(condition, inputs, rows, labels, log_probs, scores, {})
