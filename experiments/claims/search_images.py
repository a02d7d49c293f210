"""Divides a sample of CIFAR-10's training images into two Parquet files, so that the search never sees a test image.

    python experiments/claims/search_images.py OUT [CIFAR10]

The candidates train and calibrate on one file, and are judged on the other.
"""

import sys
from io import BytesIO
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from calib_lightning.data import DataLocation, find_images

SIZES = {"train": 22_500, "test": 2_500}


def png(image: Image.Image) -> bytes:
    image.save(encoded := BytesIO(), "png")
    return encoded.getvalue()


def main(out: Path, root: Path | None = None) -> None:
    source = find_images(DataLocation(name="cifar10", root=root))["train"]
    sample = np.random.default_rng(0).choice(len(source.labels), sum(SIZES.values()), replace=False)
    out.mkdir(parents=True, exist_ok=True)
    for part, rows in zip(SIZES, np.split(sample, [SIZES["train"]]), strict=True):
        columns = {
            "image": [png(source.open(row)) for row in rows],
            "label": np.array(source.classes)[source.labels[rows]],
        }
        pd.DataFrame(columns).to_parquet(out / f"{part}.parquet")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
