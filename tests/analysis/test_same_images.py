"""Which runs a comparison pairs: those whose images have the same sources, and no others."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import TINY, random_images, results, skip_figures, write_folders
from test_comparison import page, rows
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from calib_lightning import evaluate
from calib_lightning.data import original_files

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

FRAMING = transforms.Compose([transforms.Resize(20), transforms.CenterCrop(16), transforms.ToTensor()])


def model(seed=0):
    """One that takes images of any size."""
    torch.manual_seed(seed)
    return nn.Sequential(nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(48, 2))


@pytest.fixture(autouse=True)
def no_figures(monkeypatch):
    skip_figures(monkeypatch)


@pytest.fixture(scope="module")
def sweep(calib, tmp_path_factory):
    """Two runs that see the same photographs at different sizes."""
    root = tmp_path_factory.mktemp("same_images")
    for seed, part in enumerate(("train", "test")):
        write_folders(root / "pets" / part, *random_images(40, 2, (3, 66, 80), seed))
    write_folders(root / "strange", *random_images(12, 1, (3, 66, 80), 2))
    command = [*TINY, "method=sgd", "method.calibrators=[]", "trainer.max_epochs=1", "data=folder"]
    command += [f"data.root={root}/pets", "corruption=contrast", "corruption.severities=[1]", "ood=folder"]
    for size in (32, 40):
        calib(*command, f"ood.folder.root={root}/strange", f"data.image_size={size}", f"out={root}/sweep/{size}")
    return root


@pytest.fixture
def copied(sweep, tmp_path):
    return shutil.copytree(sweep / "sweep", tmp_path / "sweep")


@pytest.mark.slow
def test_two_frames_of_the_same_images_give_one_paired_table(calib, copied):
    calib("task=report", "runs=sweep", "report.resamples=20")
    small, large = (results(copied / size).set_index("shift").nll for size in ("32", "40"))
    for suite, shift in {"clean": "clean", "corrupted": "contrast"}.items():
        row = rows(copied, suite).loc["sgd (data.image_size=40)"]
        assert (row.data, row.baseline) == ("pets, 40 test images", "sgd (data.image_size=32)")
        assert row.nll_difference == pytest.approx(large[shift] - small[shift], abs=1e-5)
    small, large = (pd.read_csv(copied / size / "ood.csv").set_index("score").auroc for size in ("32", "40"))
    row = rows(copied, "outliers (folder) by entropy").loc["sgd (data.image_size=40)"]
    assert (row.auroc, row.auroc_difference) == pytest.approx((large.entropy, large.entropy - small.entropy))
    assert row.auroc_difference_low < row.auroc_difference < row.auroc_difference_high


@pytest.mark.slow
def test_runs_with_no_sources_are_paired_where_their_digests_allow(calib, sweep, copied):
    evaluate({"mine": model()}, ImageFolder(sweep / "pets/test", FRAMING), out="sweep/mine", resamples=0)
    calib("task=report", "runs=sweep", "report.resamples=20")
    expected = rows(copied).nll_difference_high
    assert rows(copied).baseline["mine"] == "sgd (data.image_size=32)"
    (copied / "32/records/sources.json").unlink()
    calib("task=report", "runs=sweep", "report.resamples=20")
    assert rows(copied).nll_difference_high.equals(expected)
    assert len(rows(copied, "corrupted")) == 1 and "task=evaluate run=… stores that" in page(copied)
    calib("task=evaluate", "run=sweep/32")
    calib("task=report", "runs=sweep", "report.resamples=20")
    assert len(rows(copied, "corrupted")) == 2


@pytest.mark.slow
def test_images_are_paired_one_by_one_whatever_their_order_and_storage(calib, tmp_path):
    pixels, labels = random_images(60, 2, (3, 8, 8))
    write_folders(tmp_path / "files", pixels, labels)
    order = np.random.default_rng(0).permutation(60)
    shuffled = TensorDataset(torch.from_numpy(pixels[order]), torch.from_numpy(labels[order]))
    options = {"metrics": {"top": lambda probs, labels: probs.max(1).mean()}, "resamples": 20}
    evaluate({"sgd": model()}, ImageFolder(tmp_path / "files", transforms.ToTensor()), out="sweep/files", **options)
    evaluate({"again": model()}, shuffled, out="sweep/arrays", **options)
    calib("task=report", "runs=sweep", "report.resamples=20")
    row = rows(tmp_path / "sweep").loc["again"]
    assert row[["nll_difference_high", "top_difference_high"]].tolist() == pytest.approx([0, 0], abs=1e-6)

    changed = pixels.copy()
    changed[0, 0, 0, 0] ^= 1
    for name, (images, answers) in {"pixel": (changed, labels), "label": (pixels, labels[::-1].copy())}.items():
        data = TensorDataset(torch.from_numpy(images), torch.from_numpy(answers))
        evaluate({name: model()}, data, out=f"sweep/{name}", resamples=0)
    calib("task=report", "runs=sweep", "report.resamples=20")
    assert rows(tmp_path / "sweep").data.nunique() == 3 and rows(tmp_path / "sweep").baseline.count() == 1


def test_files_count_as_the_source_only_if_they_were_just_framed(tmp_path):
    write_folders(tmp_path, *random_images(6, 2, (3, 8, 8)))
    folder = ImageFolder(tmp_path, FRAMING)
    assert original_files(DataLoader(Subset(folder, [4, 1, 2]), 2), 2).files == [folder.imgs[4][0], folder.imgs[1][0]]
    assert original_files(DataLoader(folder, 2, shuffle=True), 6) is None

    class Noisy(ImageFolder):
        pass

    assert original_files(Noisy(tmp_path, FRAMING), 6) is None
    for step in (transforms.GaussianBlur(3), transforms.Resize(4), lambda image: image):
        assert original_files(ImageFolder(tmp_path, transforms.Compose([step, *FRAMING.transforms])), 6) is None
