"""`task=calibrate bundle=B input=LABELLED out=NEW`: a calibrator and thresholds, fitted again on new images."""

from dataclasses import replace
from typing import Annotated, Literal, get_args

import numpy as np
import pandas as pd
import torch
from omegaconf import DictConfig
from pydantic import ConfigDict, Field, NonNegativeInt

from calib_lightning.analysis.guarantees import AbstentionSettings, announce_best_risk, fit_guarantee, shortfalls
from calib_lightning.base.errors import UserError
from calib_lightning.base.hashing import digest
from calib_lightning.base.settings import CalibratorName, FittedScoreName, Name, Settings, UserPath, ZeroOrMore
from calib_lightning.bundles.bundled import answer_to_pattern
from calib_lightning.bundles.export import copy_bundle, require_empty
from calib_lightning.bundles.trained_on import read_trained_on
from calib_lightning.data.depth import SIXTEEN_BITS
from calib_lightning.data.duplicates import Duplicates
from calib_lightning.data.images import Images, to_unit
from calib_lightning.data.labelled import Labelled, read_labelled
from calib_lightning.data.sampling import Pool
from calib_lightning.data.splits import lacking, like
from calib_lightning.evaluation.features import inputs_for
from calib_lightning.evaluation.inference import InferenceSettings
from calib_lightning.evaluation.predict import joined
from calib_lightning.metrics.guarantees import holdout_sizes
from calib_lightning.metrics.outcomes import Outcomes
from calib_lightning.metrics.paired import HEADLINE
from calib_lightning.metrics.summary import summarise
from calib_lightning.monitoring.reference import FEWEST_TO_FIT, Reference
from calib_lightning.monitoring.scores import scores_named
from calib_lightning.predictors.calibrators import CALIBRATORS, Calibration, check_calibrators
from calib_lightning.predictors.predictor import MemberOutputs, Predictor
from calib_lightning.report.tables import metrics_table, print_table
from calib_lightning.runtime.console import log, progress
from calib_lightning.store.bundles import Manifest, read_manifest
from calib_lightning.store.conditions import CLEAN
from calib_lightning.store.records import Record
from calib_lightning.tasks.invocation import overridden
from calib_lightning.tasks.overrides import own_settings
from calib_lightning.tasks.serving import BundleRequest, Reading

_MOST_HOLDOUT = 0.75  # Of the images. It gets half, or more if the risk needs them.
_MOST_SEEN = 0.75  # Beyond that share, input= is the run's own training set, and the rest has been fitted on as well.
_OF_THE_OLD_CALIBRATOR = {"temperature", "calibrator_precision", "validation_nll"}


class _Labelled(Reading):
    label_column: Name | None
    split_column: Literal[False] | Name | None
    duplicates: Literal["group", "keep"]
    split_seed: NonNegativeInt
    labels_as_written: bool


class _Method(Settings):
    model_config = ConfigDict(extra="ignore")

    calibrators: Annotated[ZeroOrMore[CalibratorName], Field(max_length=1)]


class _Request(BundleRequest):
    out: UserPath
    data: _Labelled
    method: _Method
    abstention: AbstentionSettings


def run(config: DictConfig) -> None:
    request = own_settings(_Request, config)
    manifest = read_manifest(request.bundle)
    require_empty(request.out)
    kind, abstention = _calibrator(request, manifest), _abstention(request, manifest)
    fitting, holdout = _read(request, manifest, abstention)
    old = request.load_bundle()
    inference, reference = InferenceSettings(request.data.eval_batch_size), None
    is_known = fitting.labels >= 0
    if is_known.sum() >= FEWEST_TO_FIT:
        reference = Reference.fit(
            old, fitting.first(0), _of_known_classes(fitting), _of_known_classes(holdout), inference
        )
    elif abstention.score in get_args(FittedScoreName):
        raise UserError(f"abstention.score={abstention.score} needs {FEWEST_TO_FIT} images or more to be fitted on")
    scores = scores_named([abstention.score], reference)

    # The members' outputs are kept, so that one pass serves the old calibrator and the new.
    outputs = [_member_outputs(old.scored_by(scores), images, inference) for images in (fitting, holdout)]
    plain = old.calibrated(torch.nn.Identity())
    fitted = Calibration(torch.nn.Identity(), {}, [])
    if kind:
        log_probs = torch.from_numpy(_record(plain, outputs[0], fitting).log_probs[is_known])
        fitted = Calibration.fit(CALIBRATORS[kind], log_probs, torch.from_numpy(fitting.labels[is_known]))
    new = old.calibrated(fitted.module.to(holdout.device)).scored_by(scores)
    proposal, held = (_record(new, *pair) for pair in zip(outputs, (fitting, holdout), strict=True))
    groups = None if holdout.groups is None else np.unique(holdout.groups, return_inverse=True)[1]
    guarantee = fit_guarantee(proposal, held, abstention, groups)

    facts = {key: value for key, value in manifest.facts.items() if key not in _OF_THE_OLD_CALIBRATOR}
    changes = {
        "name": manifest.name.removesuffix(f"+{_kind_of(manifest)}") + f"+{kind}" * bool(kind),
        "digest": digest(manifest.digest, kind, fitting.fingerprint, fitting.contents),
        "facts": facts | fitted.metadata,
        "abstention": guarantee.stored(abstention),
        "check": answer_to_pattern(new, old.preprocessing).tolist(),
    }
    copy_bundle(request.bundle, manifest.model_copy(update=changes), request.out, reference, fitted.module)
    _print({"before": _record(old, outputs[1], holdout), "after": held}, groups)
    if (threshold := guarantee.threshold) is not None:
        share = (held.uncertainties[guarantee.score] <= threshold).mean()
        log.info(
            "For a risk of %g, it accepts %.0f%% of those images, by %s.", abstention.risk, 100 * share, guarantee.score
        )
    for warning in (
        *fitted.warnings,
        *(text for _, text in shortfalls({"": guarantee}, abstention, "the number in input=", manifest.classes)),
    ):
        log.warning("%s", warning)
    log.info("Bundle: %s", request.out)


def _of_known_classes(images: Images) -> Images:
    return replace(images, rows=images.rows[images.labels >= 0])


def _kind_of(manifest: Manifest) -> str | None:
    return next((kind for kind in CALIBRATORS if manifest.name.endswith(f"+{kind}")), None)


def _calibrator(request: _Request, manifest: Manifest) -> str | None:
    """The one that is typed, or else the bundle's own kind, or else a temperature."""
    own = None if "method.calibrators" in overridden() else _kind_of(manifest)
    kinds = [own] if own else [*request.method.calibrators]
    check_calibrators(kinds, len(manifest.classes))
    return next(iter(kinds), None)


def _abstention(request: _Request, manifest: Manifest) -> AbstentionSettings:
    """The bundle's own, but for what is typed."""
    stored = manifest.abstention.model_dump(include=set(AbstentionSettings.model_fields)) if manifest.abstention else {}
    return request.abstention.model_copy(
        update={key: value for key, value in stored.items() if f"abstention.{key}" not in overridden()}
    )


def _read(request: _Request, manifest: Manifest, abstention: AbstentionSettings) -> tuple[Images, Images]:
    """The images that fit the calibrator and propose thresholds, and those that certify one."""
    data, classes = request.data, manifest.classes
    table = data.table(request.input)
    columns = replace(table.columns, label=data.label_column, split=data.split_column)
    table = replace(table, columns=columns, classes=classes, has_labels=True, as_written=data.labels_as_written)
    found = read_labelled(table, classes, ("train", "validation", "holdout", "test"), data.split_seed, "input")
    if data.group_column and found.source.groups is None:
        raise UserError("data.group_column is for a table or Parquet files, and input= has class folders")
    if data.duplicates == "group" or "data.duplicates" not in overridden():
        Duplicates().group(found.source)
    found, preprocessing = _never_trained_on(found, request), data.preprocessing(manifest)
    blank = Images(found.source, found.rows, preprocessing, request.trainer.device(), 0, data.workers)
    images, lost = like(blank, found.source, found.rows, preprocessing.pixel_range or SIXTEEN_BITS, data.skip_damaged)

    pool, enough = (
        Pool.of(found.source, images.rows, data.split_seed),
        holdout_sizes(abstention.risk, abstention.confidence)[1],
    )
    if len(pool) < 2:
        raise UserError(
            f"input={request.input} has too few images, or groups of them, to fit on some and hold out others"
        )
    rest, rows = pool.take_last(max(len(pool) // 2, min(enough, int(_MOST_HOLDOUT * len(pool)))))
    fitting, holdout = replace(images, rows=rest.rows), replace(images, rows=rows)
    log.info("Fitting on %s images, and holding out %s.", f"{len(fitting):,}", f"{len(holdout):,}")
    every = np.arange(len(classes))
    for warning in (*found.warnings, *lost, *lacking("fitting", fitting, every), *lacking("holdout", holdout, every)):
        log.warning("%s", warning)
    announce_best_risk(holdout.independent, holdout.groups is not None, abstention, "label more images")
    return fitting, holdout


def _never_trained_on(found: Labelled, request: _Request) -> Labelled:
    """Leaves out the bundle's training images, and their groups. On those a model looks better than it is."""
    source, rows = found.source, found.rows
    is_seen = np.isin(source.contents(rows), read_trained_on(request.bundle))
    if source.groups is not None:
        is_seen = pd.Index(source.groups[rows]).isin(source.groups[rows[is_seen]])
    seen = f"{is_seen.sum():,} of the {len(rows):,} images in {request.input} were trained on, or are grouped with such"
    if is_seen.mean() > _MOST_SEEN:
        raise UserError(f"{seen}: give labelled images that the model has never seen")
    return replace(
        found, rows=rows[~is_seen], warnings=found.warnings + [f"{seen}, and are left out"] * int(is_seen.any())
    )


@torch.no_grad()
def _member_outputs(predictor: Predictor, images: Images, inference: InferenceSettings) -> list[MemberOutputs]:
    inputs = inputs_for(predictor.frozen_backbone, images, inference)
    size = inference.batch_for(predictor, images.preprocessing.shape, images.device)
    batches = progress(inputs.batches(size), "Predicting", total=-(-len(images) // size), unit="batch")
    return [predictor.run_members(to_unit(batch), inference.run, predictor.needs_features) for batch in batches]


@torch.no_grad()
def _record(predictor: Predictor, outputs: list[MemberOutputs], images: Images) -> Record:
    whole = joined([predictor.read_out(each) for each in outputs])
    scores = {name: values.cpu().numpy() for name, values in whole.uncertainties.items()}
    return Record(CLEAN, "", images.rows, images.labels, whole.log_probs.cpu().numpy(), scores, {})


def _print(records: dict[str, Record], groups: np.ndarray | None) -> None:
    rows = {name: summarise(Outcomes.from_logits(r.log_probs, r.labels), groups=groups) for name, r in records.items()}
    print_table(metrics_table("Held-out images, with 95% intervals", "", pd.DataFrame(rows).T, HEADLINE))
