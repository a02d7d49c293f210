"""`task=calibrate bundle=B input=LABELLED out=NEW`: a calibrator and thresholds, fitted again on new images."""

from typing import Annotated

from pydantic import Field

from calib_lightning.analysis import AbstentionSettings
from calib_lightning.base import CalibratorName, Settings, UserPath, ZeroOrMore, log
from calib_lightning.bundles import (
    LabelledReading,
    divide_labelled,
    never_trained_on,
    own_abstention,
    own_calibrator,
    read_labelled_images,
    read_trained_on,
    recalibrate_on,
    require_empty,
    save,
)
from calib_lightning.metrics import HEADLINE
from calib_lightning.predictors import check_calibrators
from calib_lightning.report import metrics_table, print_table
from calib_lightning.runs import Manifest, read_manifest
from calib_lightning.studies import Command
from calib_lightning.tasks.serving import OF_THE_USERS_IMAGES, BundleRequest


class _Method(Settings):
    calibrators: Annotated[ZeroOrMore[CalibratorName], Field(max_length=1)]


class _Request(BundleRequest):
    out: UserPath
    data: LabelledReading
    method: _Method
    abstention: AbstentionSettings


def run_calibrate(command: Command) -> None:
    """Fit a bundle's calibrator and thresholds again on labelled images, and save the result as a new bundle."""
    request = command.own_settings(_Request, only_if_typed=OF_THE_USERS_IMAGES)
    manifest = read_manifest(request.bundle)
    require_empty(request.out)
    calibrator = _calibrator(request, manifest, command.typed)
    changes = {key: value for key, value in request.abstention if f"abstention.{key}" in command.typed}
    abstention = own_abstention(manifest, changes) if manifest.abstention else request.abstention

    labelled = read_labelled_images(request.input, manifest.classes, request.data)
    labelled = never_trained_on(labelled, read_trained_on(request.bundle))
    fitting, holdout = divide_labelled(labelled, manifest, request.data, abstention, request.trainer.device())
    recalibrated = recalibrate_on(
        request.load_bundle(), fitting, holdout, calibrator, abstention, request.data.inference
    )
    save(recalibrated.predictor, request.out)

    print_table(metrics_table("Held-out images, with 95% intervals", "", recalibrated.held_out, HEADLINE))
    if recalibrated.accepted is not None:
        share = f"{recalibrated.accepted:.0%}"
        log.info("For a risk of %g, it accepts %s of those images, by %s.", abstention.risk, share, abstention.score)
    for warning in recalibrated.warnings:
        log.warning("%s", warning)
    log.info("Bundle: %s", request.out)


def _calibrator(request: _Request, manifest: Manifest, typed: list[str]) -> str | None:
    """Return the calibrator that is typed, or else the bundle's own kind, or else the default."""
    stored = None if "method.calibrators" in typed else own_calibrator(manifest)
    kinds = [stored] if stored else [*request.method.calibrators]
    check_calibrators(kinds, len(manifest.classes))
    return kinds[0] if kinds else None
