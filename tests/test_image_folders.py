"""Folders of photographs as people have them."""

import numpy as np
import pytest
import torch
from helpers import random_images, request, write_folders
from PIL import Image

from calib_lightning.data import scan
from calib_lightning.data.preprocessing import Preprocessing
from calib_lightning.data.splits import make_splits
from calib_lightning.inputs import limits
from calib_lightning.runtime.console import show_messages


def splits_of(root, *overrides):
    return make_splits(request("data=folder", f"data.root={root}", *overrides).data, torch.device("cpu"))


def test_every_damaged_file_is_named_before_training(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(limits, "PIXELS", 10_000)
    show_messages()
    write_folders(tmp_path / "train", *random_images(20, 2), "ab")
    write_folders(tmp_path / "test", *random_images(4, 2), "ab")
    Image.fromarray(random_images(1, 1, (64, 64, 3))[0][0]).save(half := tmp_path / "train/a/half.jpg")
    half.write_bytes(half.read_bytes()[:-200])
    (tmp_path / "train/b/text.png").write_text("no image")
    (tmp_path / "train/b/link.png").symlink_to("gone.png")
    (tmp_path / "test/a/phone.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    Image.new("L", (101, 100)).save(tmp_path / "test/b/huge.png")
    Image.new("L", (1, 500)).save(tmp_path / "test/b/thin.png")
    with pytest.raises(ValueError, match=r"and 5 more above. data.skip_damaged=true") as error:
        splits_of(tmp_path, "data.resident_gb=0")
    printed = capsys.readouterr().err + str(error.value)
    assert all(f"/{name}." in printed for name in ("half", "text", "link", "phone", "huge", "thin"))
    assert "more than 10,000 pixels" in printed
    splits = splits_of(tmp_path, "data.skip_damaged=true")
    assert [len(splits.train) + len(splits.validation) + len(splits.holdout), len(splits.test.resident)] == [20, 4]


def test_a_large_set_is_surveyed_once(tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "_CACHED_FROM", 1)
    write_folders(tmp_path / "set", *random_images(30, 2, (1, 20, 24)))
    assert splits_of(tmp_path / "set").train.preprocessing.shape == (1, 20, 24)
    monkeypatch.setattr(scan, "_decode_all", None)
    assert splits_of(tmp_path / "set").train.preprocessing.shape == (1, 20, 24)


def test_rotated_photographs_are_upright_and_whole(tmp_path):
    upright = random_images(1, 1, (20, 30, 3))[0][0]
    for label in "ab":
        (tmp_path / label).mkdir()
        for index, (orientation, turns) in enumerate([(6, 1), (8, 3), (6, 1), (8, 3)]):
            (exif := Image.Exif())[0x0112] = orientation
            Image.fromarray(np.rot90(upright, turns)).save(tmp_path / label / f"{index}.png", exif=exif)
    assert (splits_of(tmp_path).train.resident.permute(0, 2, 3, 1).numpy() == upright).all()


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_a_black_drawing_on_nothing_stays_visible(mode):
    drawing = Image.new("RGBA", (8, 8))
    drawing.putpixel((0, 0), (0, 0, 0, 255))
    pixels = Preprocessing(3, 8, 8).fit(drawing.convert(mode))
    assert (pixels[:, 0, 0] == 0).all() and (pixels.flatten(1)[:, 1:] == 255).all()


def test_a_class_of_two_images_trains_and_loose_images_are_reported(tmp_path, capsys):
    show_messages()
    write_folders(tmp_path, random_images(42, 1)[0], [0] * 40 + [1] * 2)
    Image.new("L", (8, 8)).save(tmp_path / "stray.png")
    assert 1 in splits_of(tmp_path).train.labels
    assert "in no class folder and are left out, such as stray.png" in capsys.readouterr().err
