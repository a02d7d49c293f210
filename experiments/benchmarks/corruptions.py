"""Images per second over the 15 common corruptions at 5 severities, on one thread, against two other libraries.

    make bench [ARGS="--images FOLDER"]

Every library gets the same images in the form that it asks for, and one untimed call for each cell. A cell's time is
the better of two more. The overall rate is images divided by time, over all 75 cells.
"""

import os

for variable in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS"):
    os.environ[variable] = "1"

import argparse
import timeit
import warnings
from collections.abc import Callable
from pathlib import Path

import cv2
import imagecorruptions
import pandas as pd
import torch
from PIL import Image
from sklearn.datasets import load_sample_images
from torch_uncertainty.transforms import corruption as transforms
from torchvision.transforms import RandomResizedCrop
from torchvision.transforms.functional import pil_to_tensor

from calib_lightning.corruptions import COMMON_CORRUPTIONS, SEVERITIES, corrupt

IMAGES = {32: 200, 224: 12}
Work = Callable[[], object]


def ours(images: torch.Tensor, name: str, severity: int) -> dict[str, Work]:
    return {"batch": lambda: corrupt(images, name, severity)}


def imagecorruptions_imaug(images: torch.Tensor, name: str, severity: int) -> dict[str, Work]:
    arrays = images.permute(0, 2, 3, 1).contiguous().numpy()
    return {"each": lambda: [imagecorruptions.corrupt(array, severity, name) for array in arrays]}


def torch_uncertainty(images: torch.Tensor, name: str, severity: int) -> dict[str, Work]:
    title = {"elastic_transform": "Elastic", "jpeg_compression": "JPEGCompression"}.get(
        name, name.title().replace("_", "")
    )
    transform, floats = getattr(transforms, title)(severity), images / 255
    ways: dict[str, Work] = {"each": lambda: [transform(image) for image in floats]}
    return ways | ({"batch": lambda: transform(floats)} if getattr(transform, "batchable", False) else {})


LIBRARIES = {
    "calib_lightning": ours,
    "imagecorruptions-imaug": imagecorruptions_imaug,
    "torch-uncertainty": torch_uncertainty,
}


def seconds(ways: dict[str, Work]) -> float:
    """By the library's fastest way."""
    return min(min(timeit.repeat(work, number=1, repeat=3)[1:]) for work in ways.values())


def load_images(folder: Path | None, side: int) -> torch.Tensor:
    if folder is None:
        photographs = [Image.fromarray(image) for image in load_sample_images().images]
    else:
        photographs = [Image.open(path).convert("RGB") for path in sorted(folder.rglob("*.*"))[: IMAGES[side]]]
    torch.manual_seed(0)
    crop = RandomResizedCrop(side)
    return torch.stack([pil_to_tensor(crop(photographs[i % len(photographs)])) for i in range(IMAGES[side])])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=Path, help="photographs to crop from, in place of scikit-learn's two")
    folder = parser.parse_args().images
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    for side, count in IMAGES.items():
        images = load_images(folder, side)
        times = pd.DataFrame(
            0.0, COMMON_CORRUPTIONS, LIBRARIES
        )  # Seconds for one image, as a mean over the severities.
        for name in COMMON_CORRUPTIONS:
            for library, prepare in LIBRARIES.items():
                total = sum(seconds(prepare(images, name, severity)) for severity in SEVERITIES)
                times.loc[name, library] = total / (len(SEVERITIES) * count)
        times.loc["all 15"] = times.mean()
        print(f"\nImages per second at {side} pixels ({count} images a cell):\n{(1 / times).round().astype(int)}")
        overall = times.loc["all 15"]
        print(f"{overall.drop('calib_lightning').min() / overall['calib_lightning']:.1f}× the faster peer", flush=True)


if __name__ == "__main__":
    main()
