"""Splits, limits and batches."""

import itertools

import numpy as np
import pytest
import torch
from helpers import random_images, request, write_folders
from torch.nn import functional

from calib_lightning.data import TrainingLoader, make_splits, stratified_order
from calib_lightning.data.loaders import apply_moves, draw_moves


def splits_of(*overrides):
    return make_splits(request(*overrides).data, torch.device("cpu"))


@pytest.mark.parametrize("seed", range(8))
def test_every_prefix_is_stratified(seed):
    sizes = np.random.default_rng(seed).integers(20, 200, size=5)
    labels = np.repeat(np.arange(5), sizes)
    order = stratified_order(labels, seed)
    assert sorted(order) == list(range(len(labels)))
    assert sorted(labels[order[:5]]) == list(range(5))
    counts = np.eye(5)[labels[order]].cumsum(0)
    assert np.abs(counts - np.outer(np.arange(1, len(labels) + 1), sizes / sizes.sum())).max() < 2.5


def test_splits_are_disjoint_and_cover_the_data():
    splits = splits_of()
    parts = (splits.train, splits.validation, splits.holdout, splits.test)
    assert sorted(np.concatenate([part.rows for part in parts])) == list(range(1797))
    assert [len(part) for part in parts] == [1078, 288, 72, 359]
    assert all(np.ptp(np.bincount(part.labels, minlength=10)) <= 2 + len(part) / 100 for part in parts)
    assert splits.train.resident.dtype == torch.uint8
    assert splits.train.resident.shape[1:] == (1, 32, 32)


def test_splits_follow_the_split_seed_and_not_the_runs():
    assert splits_of("seed=5").training_fingerprint == splits_of().training_fingerprint
    assert splits_of("data.limit_test=20").training_fingerprint == splits_of().training_fingerprint
    assert splits_of("data.split_seed=5").training_fingerprint != splits_of().training_fingerprint


def test_limits_sample_across_classes_that_are_stored_in_order(tmp_path):
    for seed, part in enumerate(("train", "test")):
        write_folders(tmp_path / part, *random_images(60, 3, (1, 8, 8), seed))
    splits = splits_of("data=folder", f"data.root={tmp_path}", "data.limit_train=30", "data.limit_test=9")
    assert np.bincount(splits.test.labels).tolist() == [3, 3, 3]
    assert sorted(splits.test.rows % 20) != [0, 0, 0, 1, 1, 1, 2, 2, 2]
    kept = np.concatenate([splits.train.labels, splits.validation.labels, splits.holdout.labels])
    assert np.bincount(kept).tolist() == [10, 10, 10]


def test_channel_statistics():
    splits = splits_of("data.limit_train=300")
    pixels = splits.train.resident.double() / 255
    assert np.ravel(splits.channel_statistics()) == pytest.approx([pixels.numpy().mean(), pixels.numpy().std()])


def test_augmentation_is_a_reflected_shift_and_a_flip_for_each_image():
    image = torch.arange(2 * 5 * 7, dtype=torch.uint8).view(1, 2, 5, 7)
    padded = functional.pad(image.float(), (2,) * 4, mode="reflect")[0].byte()
    crops = [padded[:, y : y + 5, x : x + 7] for y, x in itertools.product(range(5), repeat=2)]
    for flip, expected in ((False, crops), (True, crops + [crop.flip(-1) for crop in crops])):
        batch = apply_moves(
            image.expand(1000, -1, -1, -1),
            draw_moves(1000, *image.shape[-2:], flip, 2, torch.Generator().manual_seed(0)),
        )
        assert {each.numpy().tobytes() for each in batch} == {crop.numpy().tobytes() for crop in expected}


@pytest.fixture
def epoch_of(tmp_path):
    pixels, labels = random_images(60, 3, (3, 12, 12))
    pixels[:, 0] = labels[:, None, None]  # So that a batch shows whether its labels are its own.
    write_folders(tmp_path / "set", pixels, labels)

    def read(*overrides, epoch=0):
        settings = request("data=folder", f"data.root={tmp_path / 'set'}", "data.batch_size=6", *overrides).data
        loader = TrainingLoader(make_splits(settings, torch.device("cpu")).train, settings, seed=0, epoch=epoch)
        pixels, labels = map(torch.cat, zip(*loader, strict=True))
        assert len(pixels) == 6 * len(loader)
        assert torch.equal((pixels[:, 0, 0, 0] * 255).round().long(), labels)
        return pixels

    return read


@pytest.mark.parametrize("crop", ["null", "0.3"])
def test_streamed_batches_equal_resident_ones(epoch_of, crop):
    state, crop = torch.get_rng_state(), f"data.min_crop_area={crop}"
    resident = epoch_of(crop, "data.workers=0")
    assert torch.equal(epoch_of(crop, "data.resident_gb=0", "data.workers=2"), resident)
    assert not torch.equal(epoch_of(crop, epoch=1), resident)
    assert torch.equal(state, torch.get_rng_state())


def test_an_image_that_breaks_in_a_worker_is_named(epoch_of, tmp_path):
    for path in (tmp_path / "set/class001").iterdir():
        path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(ValueError, match=r"^cannot read the image .*class001.*png: "):
        epoch_of("data.resident_gb=0", "data.workers=1")
