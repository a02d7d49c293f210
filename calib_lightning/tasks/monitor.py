"""`task=monitor bundle=B input=UNLABELLED out=DIR`: whether new images have drifted, and what that costs."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd
import yaml
from omegaconf import DictConfig
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from calib_lightning.base.errors import UserError, typed_path
from calib_lightning.base.hashing import digest
from calib_lightning.base.settings import Rate, Settings, UserPath
from calib_lightning.bundles.bundled import Bundled
from calib_lightning.bundles.reference_file import read_reference
from calib_lightning.data.images import Images, to_unit
from calib_lightning.evaluation.inference import InferenceSettings, chunk_size
from calib_lightning.evaluation.mistaken import thumbnails
from calib_lightning.evaluation.predict import predict
from calib_lightning.metrics.guarantees import holdout_sizes
from calib_lightning.monitoring.assessment import assess, require_enough
from calib_lightning.monitoring.reference import Reference
from calib_lightning.monitoring.sample import Sample, random_order, sample_size
from calib_lightning.monitoring.scores import required, scores_named
from calib_lightning.report.monitor_page import monitor_page
from calib_lightning.report.monitored import DriftTest, Monitored, StrangeImage
from calib_lightning.report.settings import ReportSettings
from calib_lightning.report.terminal import print_sentences
from calib_lightning.runtime.console import log, progress
from calib_lightning.store.bundles import Manifest, read_manifest
from calib_lightning.store.files import as_utf8, csv_bytes, refuse_links_out
from calib_lightning.store.output import OutputFolder
from calib_lightning.tasks.overrides import own_settings
from calib_lightning.tasks.serving import BundleRequest, Reading, read_unlabelled, unknown_threshold

_STRANGEST = 18
_TIMES_THE_HOLDOUT = 4  # Half of the labelled images are held out, and the threshold may accept only half of those.
_USUAL_GUARANTEE = 0.05, 0.95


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
    images = read_unlabelled(request.input, manifest, request.data, request.trainer.device())
    require_enough(len(images))
    bundle = request.load_bundle()
    with out.locked():
        found, strangest = _monitor(bundle, manifest.name, reference, images, request)
        out.write("monitor.json", as_utf8(found.as_json()))
        next_step = _ask_for_labels(out, images, manifest, request, found.drift)
        pictures = thumbnails(images, strangest) if request.report.images else {}
        settings = yaml.safe_dump(request.model_dump(mode="json"), sort_keys=False, allow_unicode=True, width=10_000)
        page = monitor_page(found, [*map(pictures.get, strangest)], next_step, out, request.report, settings)
        out.write("report.html", as_utf8(page))
    print_sentences(found.sentences, next_step)
    log.info("Report: %s", out.path / "report.html")


def _destination(request: _Request, manifest: Manifest) -> OutputFolder:
    path = request.out or Path("outputs", f"monitor-{digest(manifest.digest, str(request.input))[:8]}").absolute()
    if (path / "config.yaml").exists():
        raise UserError(f"{path} holds a run, whose report would be replaced: choose another out=")
    refuse_links_out(path, ["figures"])
    (out := OutputFolder(path)).require_free("monitor.json", "report.html")
    return out


def _monitor(
    bundle: Bundled, name: str, reference: Reference, images: Images, request: _Request
) -> tuple[Monitored, list[int]]:
    """With the rows of the strangest images."""
    inference, rate = InferenceSettings(request.data.eval_batch_size), request.monitor.false_alarm_rate
    threshold = unknown_threshold(reference, request.unknown_rate)
    order, size = random_order(len(images), request.seed), sample_size(images.preprocessing.shape)
    places, sampled, rest = order[:size], *(replace(images, rows=images.rows[each]) for each in np.split(order, [size]))
    # Not through the cache of features, which would grow with every image that is ever watched.
    sample = Sample.of(bundle, sampled.batches(chunk_size(images)), inference, sampled.groups)
    chunks = chain(sample.inputs.split(chunk_size(images)), replace(rest, resident_bytes=0).batches(chunk_size(images)))
    answers, confidence, novelty = _answers(bundle, chunks, order, inference)
    found = assess(bundle, reference, sample, inference, rate)
    drift, estimate, strangest = found.drift, found.estimate(answers[places]), np.argsort(-novelty)[:_STRANGEST]

    def strange(place: int) -> StrangeImage:
        path, label = images.source.name(images.rows[place]), bundle.classes[answers[place]]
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


def _answers(
    bundle: Bundled, chunks: Iterable[Tensor], order: np.ndarray, inference: InferenceSettings
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns each image's class, confidence and novelty. The `chunks` bring the images in this `order`."""
    scored, done = bundle.scored_by(scores_named(["novelty"], bundle.reference)), 0
    answers, confidence, novelty = (np.empty(len(order), kind) for kind in (np.int64, np.float32, np.float32))
    with progress(None, "Predicting", total=len(order) * bundle.passes, unit="pass") as bar:
        for chunk in chunks:
            (found,) = predict([scored], [to_unit(chunk)], inference, bar)
            places = order[done : done + len(chunk)]
            answers[places] = found.log_probs.argmax(1).numpy()
            confidence[places] = found.log_probs.amax(1).exp().numpy()
            novelty[places] = found.uncertainties["novelty"].numpy()
            done += len(chunk)
    return answers, confidence, novelty


def _ask_for_labels(
    out: OutputFolder, images: Images, manifest: Manifest, request: _Request, has_drifted: bool
) -> tuple[str, str]:
    """Writes the table to fill in. It shows no answers, which would sway whoever labels. Returns the next step."""
    table, guarantee = out.path / "to_label.csv", manifest.abstention
    risk, confidence = (guarantee.risk, guarantee.confidence) if guarantee else _USUAL_GUARANTEE
    enough = _TIMES_THE_HOLDOUT * holdout_sizes(risk, confidence)[1]
    rows = images.rows[random_order(len(images), request.seed)[: request.monitor.to_label or enough]]
    out.offer(table.name, csv_bytes(pd.DataFrame({"path": [*map(images.source.name, rows)], "label": ""})))
    paths = {"bundle": request.bundle, "input": table, "out": out.path / "bundle"}
    words = [
        "calib task=calibrate",
        *(typed_path(*each) for each in paths.items()),
        *["trust_code=true"] * request.trust_code,
    ]
    has_lost_one = has_drifted and guarantee is not None and guarantee.threshold is not None
    purpose = "To restore the guarantee" if has_lost_one else "To measure the accuracy and get a guarantee"
    return f"{purpose}, fill in the labels in {table.name} and run", " ".join(words)
