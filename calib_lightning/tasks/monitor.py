"""`task=monitor bundle=B input=UNLABELLED out=DIR`: whether new images have drifted, and what that costs."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import yaml
from omegaconf import DictConfig
from pydantic import NonNegativeInt, PositiveInt

from calib_lightning.base.errors import UserError, typed_path
from calib_lightning.base.hashing import digest
from calib_lightning.base.settings import Rate, Settings, UserPath
from calib_lightning.bundles.bundled import Bundled
from calib_lightning.bundles.reference_file import read_reference
from calib_lightning.data.images import Images, to_unit
from calib_lightning.evaluation.features import inputs_for
from calib_lightning.evaluation.inference import InferenceSettings, chunk_size
from calib_lightning.evaluation.mistaken import printable, thumbnails
from calib_lightning.evaluation.predict import predict
from calib_lightning.metrics.guarantees import holdout_sizes
from calib_lightning.monitoring.assessment import assess, require_enough
from calib_lightning.monitoring.reference import Reference
from calib_lightning.monitoring.sample import Sample, random_order, random_sample
from calib_lightning.monitoring.scores import required, scores_named
from calib_lightning.report.monitor_page import monitor_page
from calib_lightning.report.monitored import DriftTest, Monitored, StrangeImage
from calib_lightning.report.settings import ReportSettings
from calib_lightning.report.terminal import print_sentences
from calib_lightning.runtime.console import log, progress
from calib_lightning.store.bundles import Manifest, read_manifest
from calib_lightning.store.files import refuse_links_out, write_table, write_text
from calib_lightning.tasks.overrides import own_settings
from calib_lightning.tasks.serving import BundleRequest, Reading, read_unlabelled, unknown_threshold

_STRANGEST = 18
_TIMES_THE_HOLDOUT = 4  # Half of the labelled images are held out, and the threshold may accept only half of those.
_USUAL_GUARANTEE = 0.05, 0.95
_UNFILLED = re.compile(rb"path,label\n(.+,\n)*")


class _Options(Settings):
    false_alarm_rate: Rate
    to_label: PositiveInt | None


class _Request(BundleRequest):
    out: UserPath | None
    unknown_rate: Rate
    monitor: _Options
    seed: NonNegativeInt
    data: Reading
    report: ReportSettings


def run(config: DictConfig) -> None:
    request = own_settings(_Request, config)
    manifest = read_manifest(request.bundle)
    reference = required(read_reference(request.bundle, manifest.digest), "task=monitor")
    out = _destination(request, manifest)
    images = read_unlabelled(request.input, manifest, request.data, request.trainer.device(), out / "figures")
    require_enough(len(images))
    bundle = request.load_bundle()
    found, strangest = _monitor(bundle, manifest.name, reference, images, request)

    write_text(out / "monitor.json", found.as_json())
    next_step = _ask_for_labels(out, images, manifest, request, found.drift)
    pictures = thumbnails(images, strangest) if request.report.images else {}
    settings = yaml.safe_dump(request.model_dump(mode="json"), sort_keys=False, allow_unicode=True)
    page = monitor_page(found, [*map(pictures.get, strangest)], next_step, out / "figures", request.report, settings)
    write_text(out / "report.html", page)
    print_sentences(found.sentences, next_step)
    log.info("Report: %s", out / "report.html")


def _destination(request: _Request, manifest: Manifest) -> Path:
    out = request.out or Path("outputs", f"monitor-{digest(manifest.digest, str(request.input))[:8]}").absolute()
    result = out / "monitor.json"
    is_ours = result.is_file() and b'"made_by": "task=monitor"' in result.read_bytes()
    for path in (result, out / "report.html", out / "config.yaml", *[out] * out.is_file()):
        if path.exists() and not is_ours:
            raise UserError(f"{path} exists and was not written by task=monitor: choose another out=")
    refuse_links_out(out, ["figures"])
    return out


def _monitor(
    bundle: Bundled, name: str, reference: Reference, images: Images, request: _Request
) -> tuple[Monitored, list[int]]:
    """With the rows of the strangest images."""
    inference, rate = InferenceSettings(request.data.eval_batch_size), request.monitor.false_alarm_rate
    threshold = unknown_threshold(reference, request.unknown_rate)
    answers, confidence, novelty = _answers(bundle, images, inference)
    places = random_sample(len(images), images.preprocessing.shape, request.seed)
    sample = Sample.read(bundle, replace(images, rows=images.rows[places]), inference)
    found = assess(bundle, reference, sample, inference, rate)
    drift, estimate, strangest = found.drift, found.estimate(answers[places]), np.argsort(-novelty)[:_STRANGEST]

    def strange(place: int) -> StrangeImage:
        path, label = printable(images.source.name(images.rows[place])), bundle.classes[answers[place]]
        unknown = None if threshold is None else bool(novelty[place] > threshold)
        return StrangeImage(path, label, float(confidence[place]), float(novelty[place]), unknown)

    return Monitored(
        predictor=name,
        images=len(images),
        sampled=len(sample),
        independent=found.independent,
        drift=drift.found,
        drift_p_value=drift.p_value,
        false_alarm_rate=rate,
        changed=drift.changed,
        estimated_accuracy=estimate.accuracy if estimate else None,
        estimated_accuracy_low=estimate.low if estimate else None,
        estimated_accuracy_high=estimate.high if estimate else None,
        estimators=estimate.estimators if estimate else {},
        no_estimate_because=found.doubt,
        class_shares=dict(zip(bundle.classes, found.found_shares.tolist(), strict=True)),
        unknown_share=None if threshold is None else float((novelty > threshold).mean()),
        unknown_rate=request.unknown_rate,
        reference_images=reference.histograms.count,
        reference_accuracy=reference.validated.accuracy,
        reference_class_shares=dict(zip(bundle.classes, reference.validated.shares.tolist(), strict=True)),
        tests={
            test: DriftTest(p, drift.beyond_shares.get(test), drift.above_median.get(test))
            for test, p in drift.p_values.items()
        },
        strangest=[*map(strange, strangest)],
    ), images.rows[strangest].tolist()


def _answers(bundle: Bundled, images: Images, inference: InferenceSettings) -> list[np.ndarray]:
    """Each image's class, confidence and novelty."""
    scored, parts = bundle.scored_by(scores_named(["novelty"], bundle.reference)), []
    chunks = inputs_for(bundle.frozen_backbone, images, inference).batches(chunk_size(images))
    with progress(None, "Predicting", total=len(images) * bundle.passes, unit="pass") as bar:
        for chunk in chunks:
            (found,) = predict([scored], [to_unit(chunk)], inference, bar)
            parts.append([found.log_probs.argmax(1), found.log_probs.amax(1).exp(), found.uncertainties["novelty"]])
    return [np.concatenate(column) for column in zip(*parts, strict=True)]


def _ask_for_labels(
    out: Path, images: Images, manifest: Manifest, request: _Request, has_drifted: bool
) -> tuple[str, str]:
    """Writes the table to fill in. It shows no answers, which would sway whoever labels. Returns the next step."""
    table, guarantee = out / "to_label.csv", manifest.abstention
    risk, confidence = (guarantee.risk, guarantee.confidence) if guarantee else _USUAL_GUARANTEE
    enough = _TIMES_THE_HOLDOUT * holdout_sizes(risk, confidence)[1]
    rows = images.rows[random_order(len(images), request.seed)[: request.monitor.to_label or enough]]
    if table.exists() and not _UNFILLED.fullmatch(table.read_bytes()):
        log.warning("%s has been changed, so it stays as it is: move it away to get a new sample", table)
    else:
        write_table(table, pd.DataFrame({"path": [*map(images.source.name, rows)], "label": ""}))
    paths = {"bundle": request.bundle, "input": table, "out": out / "bundle"}
    words = [
        "calib task=calibrate",
        *(typed_path(*each) for each in paths.items()),
        *["trust_code=true"] * request.trust_code,
    ]
    has_lost_one = has_drifted and guarantee is not None and guarantee.threshold is not None
    purpose = "To restore the guarantee" if has_lost_one else "To measure the accuracy and get a guarantee"
    return f"{purpose}, fill in the labels in {table.name} and run", " ".join(words)
