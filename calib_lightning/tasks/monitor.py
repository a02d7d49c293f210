"""`task=monitor bundle=B input=UNLABELLED out=DIR`: whether new images have drifted, and what that costs."""

from pathlib import Path

import pandas as pd
import yaml
from pydantic import NonNegativeInt, PositiveInt

from calib_lightning.base import (
    OutputFolder,
    Rate,
    Settings,
    UserError,
    UserPath,
    as_utf8,
    csv_bytes,
    digest,
    format_path_override,
    log,
    refuse_links_out,
)
from calib_lightning.bundles import ReadingSettings, monitor_images, read_reference, read_unlabelled
from calib_lightning.data import Images
from calib_lightning.evaluation import encode_thumbnails
from calib_lightning.metrics import holdout_sizes
from calib_lightning.monitoring import random_order, require_enough_for_shift, require_reference
from calib_lightning.report import ReportSettings, print_sentences, render_monitor_page
from calib_lightning.runs import Manifest, read_manifest
from calib_lightning.studies import Command
from calib_lightning.tasks.serving import DATA_KEYS_ONLY_IF_TYPED, BundleRequest

_TIMES_THE_HOLDOUT = 4  # Half of the labelled images are held out, and the threshold may accept only half of those.
_USUAL_GUARANTEE = 0.05, 0.95  # The risk and the confidence, for a bundle that has none of its own.


class _Options(Settings):
    false_alarm_rate: Rate
    to_label: PositiveInt | None


class _Request(BundleRequest):
    out: UserPath | None
    unknown_rate: Rate
    monitor: _Options
    seed: NonNegativeInt
    data: ReadingSettings
    report: ReportSettings


def run_monitor(command: Command) -> None:
    """Test unlabelled images for drift, and write monitor.json, a report and a table of images to label."""
    request = command.own_settings(_Request, only_if_typed=DATA_KEYS_ONLY_IF_TYPED)
    manifest = read_manifest(request.bundle)
    require_reference(read_reference(request.bundle, manifest), "task=monitor")
    out = _destination(request, manifest)
    images = read_unlabelled(request.input, manifest, request.data, request.trainer.device())
    require_enough_for_shift(len(images))
    bundle = request.load_bundle()
    with out.locked():
        findings, strangest = monitor_images(
            bundle,
            images,
            request.data.inference,
            false_alarm_rate=request.monitor.false_alarm_rate,
            unknown_rate=request.unknown_rate,
            seed=request.seed,
        )
        out.write("monitor.json", as_utf8(findings.as_json()))
        next_step = _ask_for_labels(out, images, manifest, request, findings.drift)
        pictures = encode_thumbnails(images, strangest) if request.report.images else {}
        settings = yaml.safe_dump(request.model_dump(mode="json"), sort_keys=False, allow_unicode=True, width=10_000)
        strangest_pictures = [pictures.get(row) for row in strangest]
        page = render_monitor_page(findings, strangest_pictures, next_step, out, request.report, settings)
        out.write("report.html", as_utf8(page))
    print_sentences(findings.sentences, next_step)
    log.info("Report: %s", out.path / "report.html")


def _destination(request: _Request, manifest: Manifest) -> OutputFolder:
    """Return the output folder. Refuse one that holds a run, or files that would be overwritten and are not ours."""
    path = request.out or Path("outputs", f"monitor-{digest(manifest.digest, str(request.input))[:8]}").absolute()
    if (path / "config.yaml").exists():
        raise UserError(f"{path} holds a run, whose report would be replaced: choose another out=")
    refuse_links_out(path, ["figures"])
    out = OutputFolder(path)
    out.require_free("monitor.json", "report.html")
    return out


def _ask_for_labels(
    out: OutputFolder, images: Images, manifest: Manifest, request: _Request, has_drifted: bool
) -> tuple[str, str]:
    """Write a table of images to label. It shows no predictions, which would sway whoever labels.

    Returns:
        The next step, as a sentence and the command that completes it.
    """
    table = out.path / "to_label.csv"
    guarantee = manifest.abstention
    risk, confidence = (guarantee.risk, guarantee.confidence) if guarantee else _USUAL_GUARANTEE
    default_count = _TIMES_THE_HOLDOUT * holdout_sizes(risk, confidence)[1]
    rows = images.rows[random_order(len(images), request.seed)[: request.monitor.to_label or default_count]]
    image_names = [images.source.name(row) for row in rows]
    out.offer(table.name, csv_bytes(pd.DataFrame({"path": image_names, "label": ""})))
    paths = {"bundle": request.bundle, "input": table, "out": out.path / "bundle"}
    words = ["calib task=calibrate", *(format_path_override(key, path) for key, path in paths.items())]
    if request.trust_code:
        words.append("trust_code=true")
    has_lost_guarantee = has_drifted and guarantee is not None and guarantee.threshold is not None
    purpose = "To restore the guarantee" if has_lost_guarantee else "To measure the accuracy and get a guarantee"
    return f"{purpose}, fill in the labels in {table.name} and run", " ".join(words)
