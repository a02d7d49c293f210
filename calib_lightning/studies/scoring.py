"""`task=score file=F`: metrics and a report for predictions that were made elsewhere."""

import re
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
from scipy.special import entr

from calib_lightning.analysis import NO_DECISION_FROM_ANSWERS, AbstentionSettings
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
from calib_lightning.report import ReportSettings, publish_run
from calib_lightning.runs import (
    CLEAN,
    HOLDOUT,
    VALIDATION,
    Condition,
    Decision,
    DecisionSettings,
    ImageAttributes,
    PredictorInfo,
    Record,
    ReportSubject,
    RunFolder,
)
from calib_lightning.scoring import Predictions, ScoreSettings, read_predictions
from calib_lightning.studies.command import Command, Outcome

_INFINITE_NLL_WARNING = "the NLL is infinite and is left out: {}. Save logits, or more digits"
_LOWEST_LOG_PROB = -30.0  # A calibrator needs a finite input where a probability was rounded to zero.
# A predictor's description, its log-probabilities [N, K], and its calibrator's state.
_Variant = tuple[PredictorInfo, np.ndarray, dict[str, Any]]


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
    with ExitStack() as stack:
        folder = _record_predictions(request, stack, command.typed)  # The file's values are freed before the report.
        publish_run(folder, request.report, request.abstention)
    return Outcome(folder.path)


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

    order = stratified_order(predictions.strata, derive_seed(request.seed, "score"))
    pool = SplitPool.of_rows(order, predictions.strata, predictions.groups, request.seed)
    parts = zip((CLEAN, VALIDATION, HOLDOUT), pool.set_aside(request.score.calibration, "score"), strict=True)
    splits = {condition: np.sort(rows) for condition, rows in parts if len(rows)}
    stored_inputs = _stored_digest(RunFolder(request.out), predictions) if request.out else None
    inputs = stored_inputs or digest(predictions.log_probs, predictions.labels)
    warnings = list(predictions.warnings)
    if predictions.impossible:
        warnings.append(_INFINITE_NLL_WARNING.format(predictions.impossible))
    info = PredictorInfo("model", digest(inputs, splits[CLEAN]), warnings=warnings)
    variants: list[_Variant] = [(info, predictions.log_probs, {})]
    if VALIDATION in splits:
        kinds = _calibrators_to_fit(request.score, predictions, "score.calibrators" in typed)
        variants += [_calibrated(info, kind, predictions, splits[VALIDATION]) for kind in kinds]

    default_folder = Path(
        "outputs", f"score-{re.sub(r'[^A-Za-z0-9]+', '_', request.file.stem)}-{inputs[:8]}"
    ).absolute()
    folder = RunFolder(request.out or default_folder)
    stack.enter_context(folder.claimed("task=score", inputs, request.model_dump(mode="json", exclude={"out"})))
    for variant, log_probs, _ in variants:
        for condition, rows in splits.items():
            split_log_probs = log_probs if len(rows) == len(log_probs) else log_probs[rows]
            folder.records.save(
                variant, _make_record(condition, inputs, rows, split_log_probs, predictions.labels[rows])
            )
    folder.records.describe_images(
        {
            condition: None
            if predictions.groups is None
            else ImageAttributes(rows.tolist(), predictions.groups[rows].tolist())
            for condition, rows in splits.items()
        }
    )
    is_wrong = np.any([log_probs.argmax(axis=1) != predictions.labels for _, log_probs, _ in variants], axis=0)
    for condition, rows in splits.items():
        mistaken_ids = (
            {} if predictions.ids is None else {row: str(predictions.ids[row]) for row in rows[is_wrong[rows]].tolist()}
        )
        folder.records.keep_mistaken(condition, mistaken_ids, {})
    fitting_note = f" {len(order) - len(splits[CLEAN]):,} rows are kept for fitting." if VALIDATION in splits else ""
    about = ReportSubject(
        f"Calibration of {request.file.name}",
        predictions.reading + fitting_note,
        predictions.classes,
        "score.calibration",
        decision=decision.model_dump(exclude_defaults=True),
    )
    folder.records.describe(about)
    folder.records.write("calibrators", {variant.name: state for variant, _, state in variants if state})
    folder.records.register([variant for variant, _, _ in variants], alone=True)
    return folder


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

    log_probs = torch.from_numpy(np.nan_to_num(predictions.log_probs, neginf=_LOWEST_LOG_PROB))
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
