"""A large JPEG is decoded once, and at a reduced size in new runs alone."""

from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from helpers import TINY, job_in, random_images, to_pil
from PIL import ImageFile

from calib_lightning import load
from calib_lightning.data import FileSource, Preprocessing, sources

STUDY = [*TINY, "method=sgd", "data=folder", "data.root=photos", "data.image_size=12", "data.shift=0"]


@pytest.fixture
def photographs():
    paths = [Path("photos", "ab"[row % 2], f"{row:02}.jpg") for row in range(40)]
    for path, pixels in zip(paths, random_images(40, 2, (3, 6, 9))[0], strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        to_pil(pixels).resize((300, 200)).save(path)
    return sorted(paths)


@pytest.fixture
def decodes(monkeypatch):
    """Counts the decodes of the photographs, by file and by the width that it is decoded at."""
    counts, decode = Counter(), ImageFile.ImageFile.load

    def counted(image):
        if image.tile and "photos" in (name := getattr(image.fp, "name", "")):
            counts[Path(name).name, image.width] += 1
        return decode(image)

    monkeypatch.setattr(ImageFile.ImageFile, "load", counted)
    return counts


def test_a_reduced_decode_moves_pixels_only_a_little(photographs):
    source = FileSource(np.zeros(40, int), [], Path(), list(map(str, photographs)))
    whole, reduced = (
        torch.stack([Preprocessing(3, 24, 24, squash=True, reduce_jpeg=reduces).read(source, row) for row in range(40)])
        for reduces in (False, True)
    )
    assert 0 < (whole.float() - reduced.float()).abs().mean() < 2


@pytest.mark.slow
def test_a_study_and_its_bundle_decode_each_image_once(calib, photographs, decodes, monkeypatch):
    calib(*STUDY, "data.duplicates=keep", "corruption=fog", "attack=fgsm", "out=run")
    once = {(path.name, 38): 1 for path in photographs}
    assert decodes == once
    decodes.clear()
    calib("task=predict", "bundle=run/bundles/sgd", "input=photos", "out=kept.csv")
    assert decodes == once

    monkeypatch.setattr(sources, "_MOST_DECODED_BYTES", 5000)  # The other images are decoded again, and alike.
    calib("task=predict", "bundle=run/bundles/sgd", "input=photos", "out=streamed.csv")
    assert max(decodes.values()) == 3
    pd.testing.assert_frame_equal(pd.read_csv("kept.csv"), pd.read_csv("streamed.csv"), check_exact=True)


@pytest.mark.slow
@pytest.mark.parametrize("out", [[], ["out=run"]])
def test_a_run_of_an_earlier_release_keeps_its_pixels_and_its_folder(calib, photographs, decodes, out):
    earlier = [*STUDY, "data.flip=true", "data.resize=crop", "data.holdout=0.05", "data.duplicates=keep"]
    earlier += ["data.group_column=false", *out]
    calib(*earlier, "data.reduce_jpeg=false")
    (path,) = Path().glob("**/config.yaml")
    config = yaml.safe_load(path.read_text()) | {"format": 2}
    del config["data"]["reduce_jpeg"]
    path.write_text(yaml.safe_dump(config))
    calib(*earlier)
    assert list(Path().glob("**/config.yaml")) == [path]
    load(path.parent / "bundles/sgd").label("photos")
    assert {width for _, width in decodes} == {300}


def test_only_jpeg_images_are_known_by_how_they_are_decoded(tmp_path, photographs):
    def fingerprints(*settings):
        jobs = (job_in(tmp_path, *settings, f"data.reduce_jpeg={reduces}")[1] for reduces in ("true", "false"))
        return {job.splits.training_fingerprint for job in jobs}

    assert len(fingerprints(*STUDY)) == 2 and len(fingerprints(*TINY)) == 1
