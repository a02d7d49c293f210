"""A copy of a bundle that needs nothing outside its own folder."""

import re
from pathlib import Path

from torch import nn

from calib_lightning.base.errors import UserError
from calib_lightning.bundles.reference_file import read_reference, write_reference
from calib_lightning.bundles.tensors import TensorReader, TensorWriter
from calib_lightning.bundles.trained_on import read_trained_on, write_trained_on
from calib_lightning.monitoring.reference import Reference
from calib_lightning.runtime.console import progress
from calib_lightning.store.bundles import Manifest, read_manifest, write_manifest


def export(bundle: Path, out: Path) -> None:
    """It takes only the tensors that this predictor uses."""
    manifest = read_manifest(bundle)
    copy_bundle(bundle, manifest, out, read_reference(bundle, manifest.digest))


def require_empty(out: Path) -> None:
    """But for the tensors of a copy that was cut short."""
    if out.is_file() or any(
        not re.fullmatch(r"[0-9a-f]{16}\.safetensors|(reference|trained_on)\.json", path.name)
        for path in out.glob("[!.]*")
    ):
        raise UserError(f"{out} is not empty: choose another out=")


def copy_bundle(
    bundle: Path, manifest: Manifest, out: Path, reference: Reference | None, calibrator: nn.Module | None = None
) -> None:
    """With this `manifest`, and perhaps another calibrator. The manifest comes last, so half a copy is no bundle."""
    reader, writer, spec = TensorReader(bundle, manifest.files), TensorWriter(out), manifest.predictor
    require_empty(out)
    for state in progress(list(spec.states())[calibrator is not None :], "Exporting", unit="part"):
        writer.put(reader.get(state))
    if calibrator is not None:
        spec = spec.model_copy(update={"calibrator": writer.put(calibrator.state_dict())})
    files = writer.finish()
    if reference:
        write_reference(out, manifest.digest, reference, writer)
    write_trained_on(out, read_trained_on(bundle))
    write_manifest(out, manifest.model_copy(update={"files": files, "predictor": spec}))
