"""What the search for copies finds, and what it costs: python experiments/duplicates.py MRI MNIST CIFAR10 PACS

MRI is the brain tumour set of Bhuvaji et al., with Training/ and Testing/. The others stand for sets of distinct
images: of each, a seeded sample of 3,000 is searched. For growth, CIFAR-10's images are turned and mirrored into
100,000 PNG files, and each size is searched in a new process, from the files, with an empty cache.
"""

import multiprocessing
import os
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from calib_lightning.base import PeakMemory
from calib_lightning.data import DataLocation, Duplicates, FileSource, find_images, twin_clusters
from calib_lightning.data.duplicates import make_thumbnails

SAMPLE = 3000


def leak(root: Path) -> None:
    parts, began = find_images(DataLocation(name="folder", root=root, layout="auto")), time.perf_counter()
    train, test = Duplicates().clusters([parts["train"], parts["test"]])
    twins = np.isin(test, train).sum()
    print(f"MRI: {twins} of {len(test)} test images have a twin in training, in {time.perf_counter() - began:.1f} s")


def grouped_share(name: str, root: Path) -> None:
    if name == "PACS":
        files = [path.relative_to(root).as_posix() for path in sorted(root.glob("*/*/*.*"))]
        files = np.random.default_rng(0).choice(files, SAMPLE, replace=False).tolist()
        thumbnails = make_thumbnails(FileSource(np.zeros(SAMPLE, int), [""], root, files))
    else:
        every = make_thumbnails(find_images(DataLocation(name=name, root=root))["train"])
        thumbnails = np.random.default_rng(0).permutation(every)[:SAMPLE]
    clusters = twin_clusters(thumbnails)
    print(f"{name}: {np.mean(np.bincount(clusters)[clusters] > 1):.2%} of {len(clusters):,} images are grouped")


def timed(source: FileSource) -> None:
    began = time.perf_counter()
    with PeakMemory(torch.device("cpu")) as before:
        pass
    with PeakMemory(torch.device("cpu")) as peak:
        Duplicates().group(source)
    seconds, more = time.perf_counter() - began, (peak.bytes - before.bytes) / 1e6
    print(f"{len(source.files):,} files: {seconds:.1f} s, and {more:.0f} MB more")


def growth(cifar10: Path, folder: Path) -> None:
    source = find_images(DataLocation(name="cifar10", root=cifar10))["train"]
    files = [f"{number}.png" for number in range(100_000)]
    for number, file in enumerate(files):
        variant, row = divmod(number, len(source.labels))
        pixels = np.rot90(np.roll(np.asarray(source.open(row)), 8 * (variant // 8), 0), variant)
        Image.fromarray(pixels[:, ::-1] if variant // 4 % 2 else pixels).save(folder / file)
    whole = FileSource(np.zeros(len(files), int), [""], folder, files)
    for size in (10_000, 100_000):
        part = replace(whole, labels=whole.labels[:size], files=files[:size])
        process = multiprocessing.get_context("spawn").Process(target=timed, args=(part,))
        process.start()
        process.join()


if __name__ == "__main__":
    mri, mnist, cifar10, pacs = map(Path, sys.argv[1:])
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch
        leak(mri)
        for name, root in (("mnist", mnist), ("cifar10", cifar10), ("PACS", pacs)):
            grouped_share(name, root)
        growth(cifar10, Path(scratch))
