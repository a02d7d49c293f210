"""What a bundle knows of its own images: statistics for monitoring, and digests that recognise a training image."""

import base64
from pathlib import Path

import numpy as np

from calib_lightning.base import damaged_bundle_error, read_json, write_json
from calib_lightning.bundles.tensors import TensorReader, TensorWriter
from calib_lightning.monitoring import Reference
from calib_lightning.runs import MANIFEST, Manifest, ReferenceSpec

TRAINED_ON = "trained_on.json"  # The file, in a bundle, with the digests of its training images.


def write_reference(reference: Reference | None, writer: TensorWriter) -> ReferenceSpec | None:
    """Write the tensors of the statistics for monitoring, and return their entry in the manifest."""
    if reference is None:
        return None
    return ReferenceSpec(state=writer.put(reference.state()), files=writer.finish())


def read_reference(bundle: Path, manifest: Manifest) -> Reference | None:
    """Return the bundle's statistics for monitoring, if it has any."""
    if manifest.reference is None:
        return None
    try:
        return Reference.from_state(TensorReader(bundle, manifest.reference.files).get(manifest.reference.state))
    except KeyError as error:
        raise damaged_bundle_error(bundle / MANIFEST) from error


def write_trained_on(bundle: Path, digests: np.ndarray) -> None:
    """Write the `digests` [N] of the training images' files. If there are none, remove any that were written before."""
    if len(digests):
        packed = np.unique(digests).astype("<i8").tobytes()
        write_json(bundle / TRAINED_ON, "trained_on", base64.b64encode(packed).decode())
    else:
        (bundle / TRAINED_ON).unlink(missing_ok=True)


def read_trained_on(bundle: Path) -> np.ndarray:
    """Return the digests of the training images' files. A model trained elsewhere, or not from files, has none."""
    path = bundle / TRAINED_ON
    encoded = read_json(path, "trained_on") if path.exists() else ""
    try:
        return np.frombuffer(base64.b64decode(encoded, validate=True), "<i8")
    except (ValueError, TypeError) as error:
        raise damaged_bundle_error(path) from error
