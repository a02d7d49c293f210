"""`task=predict` and `task=export`, and the settings of every task that runs a bundle."""

from collections import Counter
from pathlib import Path

import torch

from calib_lightning.base import OutputFolder, Rate, Settings, UserError, UserPath, csv_bytes, digest, log
from calib_lightning.bundles import (
    Bundle,
    ExportSettings,
    LabelledReadingSettings,
    ReadingSettings,
    TrialImages,
    check_export,
    export_file,
    export_folder,
    find_evidence,
    is_single_file,
    label_in_chunks,
    load,
    read_unlabelled,
    write_folder_card,
)
from calib_lightning.runs import Manifest, read_manifest
from calib_lightning.studies import Command

# The default data set has its own values for these, and `input=` is no part of it.
DATA_KEYS_ONLY_IF_TYPED = ("data.group_column", "data.duplicates")


class Hardware(Settings):
    """The one setting of `trainer.*` that a task on a bundle reads."""

    accelerator: str

    def device(self) -> torch.device:
        """Return the device that `accelerator` asks for, or refuse it if it is not available."""
        available = torch.accelerator.current_accelerator(check_available=True)
        if self.accelerator == "cpu" or (self.accelerator == "auto" and available is None):
            return torch.device("cpu")
        if available is None or self.accelerator not in ("auto", "gpu", available.type):
            raise UserError(f"trainer.accelerator={self.accelerator} is not available here")
        return available


class BundleRequest(Settings):
    """The settings of every task that runs a bundle on `input=`."""

    bundle: UserPath
    input: UserPath
    trust_code: bool
    trainer: Hardware

    def load_bundle(self) -> Bundle:
        return load(self.bundle, device=self.trainer.device(), trust_code=self.trust_code)


class _PredictRequest(BundleRequest):
    out: UserPath | None
    threshold: float | None
    unknown_rate: Rate
    adapt: bool
    data: ReadingSettings


class _ExportRequest(Settings):
    bundle: UserPath
    out: UserPath
    export: ExportSettings
    threshold: float | None
    unknown_rate: Rate
    input: UserPath | None
    data: LabelledReadingSettings
    trust_code: bool


def run_predict(command: Command) -> None:
    """Write predictions.csv for an image, or for a folder or a table of them."""
    request = command.own_settings(_PredictRequest, only_if_typed=DATA_KEYS_ONLY_IF_TYPED)
    manifest = read_manifest(request.bundle)
    out = _predictions_file(request, manifest)
    folder = OutputFolder(out.parent)
    folder.require_free(out.name)
    images = read_unlabelled(request.input, manifest, request.data, request.trainer.device())
    tables = label_in_chunks(
        request.load_bundle(),
        images,
        request.data.inference,
        adapt=request.adapt,
        threshold=request.threshold,
        unknown_rate=request.unknown_rate,
    )
    counts: Counter[str] = Counter()
    with folder.locked(), folder.writing(out.name) as partial, partial.open("wb") as file:
        for index, table in enumerate(tables):
            counts.update({name: int(table[name].sum()) for name in ("abstain", "unknown")})
            file.write(csv_bytes(table, header=index == 0))
    unknown_note = f", and marks {counts['unknown']:,} unknown" if counts["unknown"] else ""
    log.info(
        "%s images, of which it abstains on %s%s: %s", f"{len(images):,}", f"{counts['abstain']:,}", unknown_note, out
    )


def run_export(command: Command) -> None:
    """Write a bundle as one ONNX or torch.export file, or as a folder that stands alone, with a model card."""
    request = command.own_settings(_ExportRequest, only_if_typed=DATA_KEYS_ONLY_IF_TYPED)
    check_export(request.out, request.export, request.threshold, has_images=request.input is not None)
    if "unknown_rate" in command.typed and request.export.outputs != "all":
        raise UserError("unknown_rate= is for a file with the output `unknown`: add export.outputs=all")
    evidence = find_evidence(read_manifest(request.bundle), request.bundle)
    if is_single_file(request.out):
        bundle = load(request.bundle, trust_code=request.trust_code)
        images = TrialImages.at(request.input, bundle, request.data) if request.input else None
        export_file(bundle, evidence, request.out, request.export, request.threshold, request.unknown_rate, images)
    else:
        export_folder(request.bundle, request.out)
        write_folder_card(request.out, evidence)
        log.info("Bundle: %s", request.out)


def _predictions_file(request: _PredictRequest, manifest: Manifest) -> Path:
    """Return the CSV file to write: `out=` itself, or predictions.csv in that folder or in a default one."""
    parts = [manifest.digest, str(request.input)]
    if request.adapt:
        parts.append("adapt")
    out = request.out or Path("outputs", f"predict-{digest(*parts)[:8]}").absolute()
    return out if out.suffix.lower() == ".csv" else out / "predictions.csv"
