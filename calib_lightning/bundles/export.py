"""A copy of a bundle that needs nothing outside its own folder."""

import re
from pathlib import Path

from calib_lightning.base.errors import UserError
from calib_lightning.bundles.tensors import TensorReader, TensorWriter
from calib_lightning.runtime.console import progress
from calib_lightning.store.bundles import read_manifest, write_manifest


def export(bundle: Path, out: Path) -> None:
    """It takes only the tensors that this predictor uses. The manifest comes last, so half a copy is no bundle."""
    manifest = read_manifest(bundle)
    reader = TensorReader(bundle, manifest.files)
    if out.is_file() or any(not re.fullmatch(r"[0-9a-f]{16}\.safetensors", path.name) for path in out.glob("[!.]*")):
        raise UserError(f"{out} is not empty: choose another out=")
    writer = TensorWriter(out)
    for state in progress(list(manifest.predictor.states()), "Exporting", unit="part"):
        writer.put(reader.get(state))
    write_manifest(out, manifest.model_copy(update={"files": writer.finish()}))
