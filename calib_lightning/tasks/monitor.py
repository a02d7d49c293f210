"""`task=monitor bundle=B input=UNLABELLED out=DIR`: whether new images have drifted, and what that costs."""

from dataclasses import replace
from datetime import UTC, datetime
from itertools import chain, count
from pathlib import Path

import numpy as np
import yaml
from pydantic import NonNegativeInt, PositiveInt

from calib_lightning.analysis import Monitored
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
from calib_lightning.bundles import (
    Bundle,
    MonitoredImages,
    ReadingSettings,
    monitor_images,
    read_reference,
    read_unlabelled,
    tally_images,
)
from calib_lightning.data import Images, printable_file_name
from calib_lightning.evaluation import encode_thumbnails
from calib_lightning.metrics import holdout_sizes
from calib_lightning.monitoring import (
    Batch,
    Histories,
    History,
    Reference,
    identify_batch,
    path_key,
    random_order,
    read_filled_labels,
    require_enough_for_shift,
    require_reference,
    table_to_label,
)
from calib_lightning.report import ReportSettings, print_sentences, render_monitor_page
from calib_lightning.runs import Manifest, read_manifest
from calib_lightning.studies import Command
from calib_lightning.tables import ReadOptions, is_missing, is_table_name, may_hold_groups, read_table
from calib_lightning.tasks.serving import DATA_KEYS_ONLY_IF_TYPED, BundleRequest

_TIMES_THE_HOLDOUT = 4  # Half of the labelled images are held out, and the threshold may accept only half of those.
_USUAL_GUARANTEE = 0.05, 0.95  # The risk and the confidence, for a bundle that has none of its own.
_HISTORY = "history.json"
_KEPT_FINDINGS = (
    "drift",
    "drift_p_value",
    "estimated_accuracy",
    "estimated_accuracy_low",
    "estimated_accuracy_high",
    "unknown_share",
)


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
    """Test unlabelled images for drift, add them to the folder's history, and write a report and a table to label."""
    request = command.own_settings(_Request, only_if_typed=DATA_KEYS_ONLY_IF_TYPED)
    manifest = read_manifest(request.bundle)
    reference = require_reference(read_reference(request.bundle, manifest), "task=monitor")
    out = _destination(request, manifest)
    images = read_unlabelled(request.input, manifest, _with_group_column(request), request.trainer.device())
    require_enough_for_shift(len(images))
    batch_id = identify_batch(images)
    bundle = request.load_bundle()
    with out.locked():
        histories = Histories.read(out.path / _HISTORY)
        history = _history_of_bundle(histories, manifest, reference, out)
        labels = read_filled_labels(_edited_tables(out), manifest.classes)
        monitored = monitor_images(
            bundle,
            images,
            request.data.inference,
            false_alarm_rate=request.monitor.false_alarm_rate,
            unknown_rate=request.unknown_rate,
            seed=request.seed,
        )
        batch = _add_batch(history, batch_id, bundle, images, monitored, request)
        to_label = _choose_images_to_label(images, monitored.answers, manifest, request)
        if batch_id not in labels or not batch.answers:  # A sample that is being labelled stays as it is.
            batch.answers = {path_key(path): answer for path, answer in to_label.items()}
        history.count_labels({key: filled.labels for key, filled in labels.items()})
        stream, history_table = history.review(batch_id, reference.histograms, request.monitor.false_alarm_rate)
        findings = replace(monitored.findings, labelled=batch.labelled, stream=stream)

        out.write(_HISTORY, as_utf8(histories.as_json()))
        out.write("monitor.json", as_utf8(findings.as_json()))
        out.offer("history.csv", csv_bytes(history_table))
        table = labels[batch_id].table if batch_id in labels else _write_table_to_label(out, [*to_label], batch_id)
        next_step = _next_step(table, manifest, request, findings)
        pictures = encode_thumbnails(images, monitored.strangest_rows) if request.report.images else {}
        settings = yaml.safe_dump(request.model_dump(mode="json"), sort_keys=False, allow_unicode=True, width=10_000)
        strangest = [pictures.get(row) for row in monitored.strangest_rows]
        page = render_monitor_page(findings, history_table, strangest, next_step, out, request.report, settings)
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
    out.require_free("monitor.json", "report.html", _HISTORY)
    return out


def _with_group_column(request: _Request) -> ReadingSettings:
    """Return the `data.*` settings, naming a table's column such as `patient` even if its values do not repeat.

    They may well repeat in the next batch.
    """
    reading = request.data
    if reading.group_column is not None or not (request.input.is_file() and is_table_name(request.input.name)):
        return reading
    table = read_table(request.input, ReadOptions("data", (), reading.sheet, as_text=True, encoding=reading.encoding))
    columns = [column for column in table.columns if may_hold_groups(column)]
    if len(columns) != 1 or not (names := table.texts(columns[0])).is_unique or names.map(is_missing).any():
        return reading
    return reading.model_copy(update={"group_column": columns[0]})


def _history_of_bundle(histories: Histories, manifest: Manifest, reference: Reference, out: OutputFolder) -> History:
    """Return this bundle's history, which is begun if it has none. Warn if that sets another bundle's aside."""
    key = digest(manifest.digest, reference.histograms.edges, reference.histograms.predicted)
    if histories.by_bundle and key != next(reversed(histories.by_bundle)):
        log.warning(
            "The last batch in %s had another bundle. Its history is kept apart, and goes on when it is used again",
            out.path,
        )
    histories.by_bundle[key] = histories.by_bundle.pop(key, History())  # The one in use comes last.
    return histories.by_bundle[key]


def _add_batch(
    history: History, batch_id: str, bundle: Bundle, images: Images, monitored: MonitoredImages, request: _Request
) -> Batch:
    """Put a batch at the end of the history or, if it is there already, renew it in its place."""
    is_new, first_seen = history.find_new(batch_id, images)
    batch = history.batches.setdefault(batch_id, Batch(datetime.now(UTC).isoformat(timespec="seconds")))
    batch.input = printable_file_name(str(request.input))
    batch.images = len(images)
    batch.findings = {key: getattr(monitored.findings, key) for key in _KEPT_FINDINGS}
    batch.first_seen = first_seen
    batch.tally = monitored.tally
    if not is_new.all():
        new_images = replace(images, rows=images.rows[is_new])
        batch.tally = tally_images(bundle, new_images, request.data.inference, request.seed)
    return batch


def _choose_images_to_label(
    images: Images, answers: np.ndarray, manifest: Manifest, request: _Request
) -> dict[str, int]:
    """Return the `answers` [N] for a random sample of the images, by path and in a random order."""
    guarantee = manifest.abstention
    risk, confidence = (guarantee.risk, guarantee.confidence) if guarantee else _USUAL_GUARANTEE
    size = request.monitor.to_label or _TIMES_THE_HOLDOUT * holdout_sizes(risk, confidence)[1]
    indices = random_order(len(images), request.seed)[:size]
    return {images.source.name(images.rows[index]): int(answers[index]) for index in indices}


def _edited_tables(out: OutputFolder) -> list[Path]:
    """Return the tables to label that somebody has changed, or has saved under a longer name or in another format."""
    return sorted(
        path for path in out.path.glob("to_label*") if is_table_name(path.name) and not out.is_ours(path.name)
    )


def _write_table_to_label(out: OutputFolder, paths: list[str], batch_id: str) -> Path:
    """Write the table under the first name that holds nobody's work. It has no answers, which would sway a person."""
    names = chain(["to_label.csv"], (f"to_label_{number}.csv" for number in count(2)))
    name = next(name for name in names if out.is_ours(name) or not (out.path / name).exists())
    out.write(name, csv_bytes(table_to_label(paths, batch_id)))
    return out.path / name


def _next_step(table: Path, manifest: Manifest, request: _Request, findings: Monitored) -> tuple[str, str]:
    """Return what to do with the `table` of images to label, as a sentence and the command that completes it."""
    paths = {"bundle": request.bundle, "input": table, "out": table.parent / "bundle"}
    words = ["calib task=calibrate", *(format_path_override(key, path) for key, path in paths.items())]
    if request.trust_code:
        words.append("trust_code=true")
    has_shifted = findings.drift or (findings.stream is not None and findings.stream.alarm)
    has_guarantee = manifest.abstention is not None and manifest.abstention.threshold is not None
    purpose = "To restore the guarantee" if has_shifted and has_guarantee else "To get a guarantee"
    if findings.labelled:
        return f"{purpose}, fill in or delete any blank rows of {table.name} and run", " ".join(words)
    measuring = f"To measure the accuracy, fill in the labels in {table.name} from the top, and repeat this command."
    return f"{measuring} {purpose}, fill in all of them and run", " ".join(words)
