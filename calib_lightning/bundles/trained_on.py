"""trained_on.json: digests of a bundle's training images. They recognise a file, and cannot give its image back."""

import base64
from pathlib import Path

import numpy as np

from calib_lightning.store.files import read_json, write_json

TRAINED_ON = "trained_on.json"


def write_trained_on(bundle: Path, contents: np.ndarray) -> None:
    """Writes the digests [N] of the images' files, if there are any."""
    if len(contents):
        packed = np.unique(contents).astype("<i8").tobytes()
        write_json(bundle / TRAINED_ON, "trained_on", base64.b64encode(packed).decode())
    else:
        (bundle / TRAINED_ON).unlink(missing_ok=True)


def read_trained_on(bundle: Path) -> np.ndarray:
    """Returns none for a model that was trained elsewhere, or not from files."""
    path = bundle / TRAINED_ON
    return np.frombuffer(base64.b64decode(read_json(path, "trained_on") if path.exists() else ""), "<i8")
