"""`task=calibrate bundle=B input=LABELLED out=NEW`: a calibrator and thresholds, fitted again on new images."""

from typing import Annotated

from pydantic import Field

from calib_lightning.analysis import AbstentionSettings
from calib_lightning.base import CalibratorName, Settings, Target, UserPath, ZeroOrMore, log
from calib_lightning.bundles import (
    LabelledReadingSettings,
    drop_training_images,
    find_evidence,
    get_calibrator_kind,
    merge_abstention_settings,
    merge_decision_settings,
    read_labelled_images,
    read_trained_on,
    recalibrate_predictor,
    require_empty_bundle_folder,
    save,
    split_fitting_and_holdout,
    write_folder_card,
)
from calib_lightning.metrics import HEADLINE_METRICS
from calib_lightning.predictors import check_calibrators
from calib_lightning.report import metrics_table, print_table
from calib_lightning.runs import DecisionSettings, Manifest, read_manifest
from calib_lightning.studies import Command
from calib_lightning.tasks.serving import DATA_KEYS_ONLY_IF_TYPED, BundleRequest


class _Method(Settings):
    calibrators: Annotated[ZeroOrMore[CalibratorName | Target], Field(max_length=1)]


class _Request(BundleRequest):
    out: UserPath
    data: LabelledReadingSettings
    method: _Method
    abstention: AbstentionSettings
    decision: DecisionSettings


def run_calibrate(command: Command) -> None:
    """Fit a bundle's calibrator and thresholds again on labelled images, and save the result as a new bundle."""
    request = command.own_settings(_Request, only_if_typed=DATA_KEYS_ONLY_IF_TYPED)
    manifest = read_manifest(request.bundle)
    require_empty_bundle_folder(request.out)
    calibrator = _calibrator(request, manifest, command.typed)
    changes = {key: value for key, value in request.abstention if f"abstention.{key}" in command.typed}
    abstention = merge_abstention_settings(manifest, changes) if manifest.abstention else request.abstention

    typed = {key: value for key, value in request.decision if f"decision.{key}" in command.typed}
    decision = merge_decision_settings(manifest, typed)
    labelled = read_labelled_images(request.input, manifest.classes, request.data)
    labelled = drop_training_images(labelled, read_trained_on(request.bundle))
    fitting, holdout = split_fitting_and_holdout(
        labelled, manifest, request.data, abstention, decision, request.trainer.device()
    )
    earlier = find_evidence(manifest, request.bundle)
    recalibrated = recalibrate_predictor(
        request.load_bundle(), fitting, holdout, calibrator, abstention, decision, request.data.inference, earlier
    )
    write_folder_card(save(recalibrated.predictor, request.out), recalibrated.predictor.manifest.evidence)

    print_table(metrics_table("Held-out images, with 95% intervals", "", recalibrated.held_out, HEADLINE_METRICS))
    if recalibrated.accepted is not None:
        share = f"{recalibrated.accepted:.0%}"
        log.info("For a risk of %g, it accepts %s of those images, by %s.", abstention.risk, share, abstention.score)
    if recalibrated.decision:
        log.info("%s", recalibrated.decision)
    for warning in recalibrated.warnings:
        log.warning("%s", warning)
    log.info("Bundle: %s", request.out)


def _calibrator(request: _Request, manifest: Manifest, typed: list[str]) -> str | Target | None:
    """Return the calibrator that is typed, or else the bundle's own kind, or else the default."""
    if "method.calibrators" not in typed and (stored := get_calibrator_kind(manifest)):
        return stored  # A user's own is not tried here: only loading the bundle asks whether its code is trusted.
    kinds = request.method.calibrators
    check_calibrators(kinds, len(manifest.classes))
    return kinds[0] if kinds else None
