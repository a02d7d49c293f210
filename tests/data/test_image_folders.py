"""Folders of photographs as people have them."""

import re
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import TINY, random_images, request, results, write_folders
from PIL import Image

from calib_lightning import evaluate, load
from calib_lightning.base import limits, show_messages
from calib_lightning.data import Preprocessing, make_splits, scanning
from calib_lightning.data.images import RandomCrop

KEEP = "data.duplicates=keep"


def splits_of(root, *overrides):
    return make_splits(request("data=folder", f"data.root={root}", *overrides).data, torch.device("cpu"))


def test_every_damaged_file_is_named_before_training(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(limits, "PIXELS", 10_000)
    show_messages()
    write_folders(tmp_path / "train", *random_images(20, 2), "ab")
    write_folders(tmp_path / "test", *random_images(4, 2, seed=1), "ab")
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
    monkeypatch.setattr(scanning, "_CACHED_FROM", 1)
    write_folders(tmp_path / "set", *random_images(30, 2, (1, 20, 24)))
    assert splits_of(tmp_path / "set").train.preprocessing.shape == (1, 20, 24)
    monkeypatch.setattr(scanning, "_decode_all", None)
    assert splits_of(tmp_path / "set").train.preprocessing.shape == (1, 20, 24)


def test_rotated_photographs_are_upright_and_whole(tmp_path):
    upright = random_images(1, 1, (20, 30, 3))[0][0]
    for label in "ab":
        (tmp_path / label).mkdir()
        for index, (orientation, turns) in enumerate([(6, 1), (8, 3), (6, 1), (8, 3)]):
            (exif := Image.Exif())[0x0112] = orientation
            Image.fromarray(np.rot90(upright, turns)).save(tmp_path / label / f"{index}.png", exif=exif)
    assert (splits_of(tmp_path, KEEP).train.resident.permute(0, 2, 3, 1).numpy() == upright).all()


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


def write(folder, names=("cats", "dogs"), count=12, seed=0, shape=(1, 8, 8)):
    write_folders(Path(folder), *random_images(count, len(names), shape, seed), names)


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("seg_train", "seg_test"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("archive/data/train", "archive/data/test"),
        ("TrainingSet", "Eval images"),
        ("train_v2", "test"),
    ],
)
def test_parts_under_other_names_and_in_wrappers(train, test):
    write(f"set/{train}"), write(f"set/{test}", count=6, seed=1)
    splits = splits_of("set")
    assert (splits.classes, len(splits.test)) == (["cats", "dogs"], 6) and "('cats', 'dogs')" in splits.description


def test_what_could_be_parts_or_classes_is_asked():
    write("set/north"), write("set/south", count=6, seed=1)
    with pytest.raises(ValueError, match=r"data.train_folder=north data.test_folder=south.*data.layout=plain"):
        splits_of("set")
    assert len(splits_of("set", "data.train_folder=north", "data.test_folder=south").test) == 6
    assert splits_of("set", "data.layout=plain").classes == ["north", "south"]
    write("vehicles/bullet_train", ["a", "b"]), write("vehicles/test_car", ["c", "d"], seed=1)
    assert splits_of("vehicles").classes == ["bullet_train", "test_car"]
    write("two/train"), write("two/val", seed=1), write("two/valid", seed=2, count=4)
    with pytest.raises(ValueError, match="could each be the validation part"):
        splits_of("two")
    assert len(splits_of("two", "data.test_folder=valid").test) == 4


def test_a_folder_that_is_not_used_is_named(capsys):
    show_messages()
    write("set/train"), write("set/eval", count=6, seed=1)
    splits_of("set")
    assert "eval is not used: data.test_folder=eval" in capsys.readouterr().err
    assert len(splits_of("set", "data.test_folder=eval").test) == 6


@pytest.mark.parametrize(
    ("folders", "root", "data"),
    [
        (["val"], "val", "imagenet"),
        (["val"], "", "imagenet"),
        (["train", "test"], "", "folder"),
        (["train/a", "train/b", "val/images"], "", "folder"),
    ],
)
def test_unsorted_images_are_told_how_to_be_sorted(folders, root, data):
    write("set", folders)
    with pytest.raises(ValueError, match="move each image into a folder that is named for its class"):
        splits_of(f"set/{root}", f"data={data}", "data.calibration=0")


def test_our_own_outputs_are_no_class(calib):
    write(".")
    command = ["data=folder", "data.root=.", *TINY, "method=sgd", "trainer.max_epochs=1"]
    calib(*command), calib(*command)
    (run,) = Path("outputs").iterdir()
    assert list(run.rglob("*.png")) and splits_of(".").classes == ["cats", "dogs"]


def test_spellings_links_and_other_formats(capsys):
    show_messages()
    write("set/train", ["Cat", "sea_lion"]), write("set/test", ["cat", "Sea lion"], 6, 1)
    write("set/train/Cat", ["more"], 2, 2)
    for link, target in {"up": "..", "here": ".", "again": "more"}.items():
        Path("set/train/Cat", link).symlink_to(target)
    Path("set/train/Cat/scan.jp2").touch(), Path("set/train/Cat/notes.txt").touch()
    splits = splits_of("set")
    assert splits.classes == ["Cat", "sea_lion"] and np.bincount(splits.parts["train"].labels).tolist() == [8, 6]
    assert "warning: 1 .jp2 files in" in capsys.readouterr().err
    write("letters", ["A", "b"]), write("letters", ["a"], seed=1)
    assert len(splits_of("letters").classes) == len(list(Path("letters").iterdir()))


def test_test_images_that_were_trained_on_are_counted():
    write("set/train", count=40), write("set/test", count=5), write("set/test/cats", ["new"], 3, 1)
    assert splits_of("set", KEEP).warnings[0].startswith("5 of the 8 test images are also among those for training")


@pytest.mark.parametrize(
    ("kind", "low", "high", "stated"),
    [
        ("u2", 0, 255, (0, 255)),
        ("u2", 0, 4095, (0, 4095)),
        ("u2", 0, 65535, (0, 65535)),
        ("i4", -1000, 3000, (-1000, 3000)),
        ("f4", 0, 1, (0, 1)),
        ("f4", -2.5, 2.5, (-2.5, 2.5)),
    ],
)
def test_deep_images_share_one_range(kind, low, high, stated):
    ramp = np.linspace(0, 1, 64).reshape(8, 8)
    for row in range(20):
        (folder := Path("set", "ab"[row % 2])).mkdir(parents=True, exist_ok=True)
        Image.fromarray((low + (high - low) * ramp / (1 + row % 2)).astype(kind)).save(folder / f"{row}.tif")
    splits = splits_of("set", KEEP)
    expected = 255 * ramp / (1 + splits.test.labels[:, None, None])
    assert np.abs(splits.test.resident[:, 0].numpy() - expected).max() <= 1.01
    assert f"from {stated[0]:g} to {stated[1]:g}" in splits.description
    narrow = splits_of("set", KEEP, f"data.pixel_range=[{low},{(low + high) / 4 + low / 2}]")
    assert narrow.test.resident[:, 0, -1, -1].min() == 255 and "are clipped to" in narrow.warnings[0]


def test_the_range_goes_into_the_bundle(calib):
    pixels = random_images(20, 2, (8, 8))[0]
    for row, image in enumerate(pixels):
        (folder := Path("set", "ab"[row % 2])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.astype(np.uint16)).save(folder / f"{row}.png")
    calib("data=folder", "data.root=set", *TINY, "method=sgd", "trainer.max_epochs=1", "out=run")
    np.testing.assert_allclose(255 * load("run/bundles/sgd").read("set/a/0.png")[0, 0], pixels[0], atol=1e-3)
    with pytest.raises(ValueError, match="values from 0 to 255, not 16 bits"):
        evaluate(torch.nn.Identity(), [(Image.open(path), 0) for path in Path("set").rglob("*.png")])


def test_dark_colours_of_sixteen_bits_are_refused():
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in random_images(1, 1, (8, 8, 3))[0][0])
    png = b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", struct.pack(">IIBBBBB", 8, 8, 16, 2, 0, 0, 0))
    write("set")
    for path in Path("set").rglob("*.png"):
        path.write_bytes(png + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b""))
    with pytest.raises(ValueError, match="colours of 16 bits"):
        splits_of("set")


def test_long_images_are_kept_whole_and_a_crop_gets_a_warning():
    pixels, labels = random_images(20, 2, (1, 32, 128))
    pixels[..., :40], pixels[..., 40:] = 255, pixels[..., 40:] // 4
    write_folders(Path("set"), pixels, labels)
    cropped, whole = splits_of("set", "data.resize=crop", KEEP), splits_of("set", KEEP)
    assert (
        "drops 75% of each: a run with data.resize=squash" in cropped.warnings[0] and cropped.test.resident.max() < 64
    )
    assert not any("crop" in each for each in whole.warnings) and (whole.test.resident[..., 0] == 255).all()
    (crops,) = whole.test.stream([torch.arange(4)], RandomCrop(0.95, 0, True))
    assert (crops[..., 0] == 255).all() and (crops[..., -1] < 64).all()


def by_brightness(num_classes):
    """Its output k is the largest for a grey level of 20 k."""
    layer, levels = torch.nn.Linear(1, num_classes), torch.arange(num_classes) * 20 / 255
    layer.weight.data, layer.bias.data = 2000 * levels[:, None], -1000 * levels**2
    return torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), layer)


def test_folders_whose_numbers_sort_as_text_get_a_warning_with_the_remedy(calib, capsys):
    labels = np.arange(48) % 12
    write_folders(
        Path("set"),
        random_images(48, 1, (1, 8, 8))[0] // 64 + 20 * labels[:, None, None, None].astype(np.uint8),
        labels,
        [*map(str, range(12))],
    )
    command = [
        "task=evaluate",
        "data=folder",
        "data.root=set",
        "model=custom",
        f"model._target_={__name__}.by_brightness",
    ]
    command += [
        "model.mean=[0]",
        "model.std=[1]",
        "corruption=none",
        "attack=none",
        "report.resamples=0",
        "trainer.precision=32-true",
    ]
    calib(*command, "out=sorted")
    (remedy,) = re.findall(r"0\.167, and would be 1\.000 .* set '(.*)' and another out=", capsys.readouterr().err)
    calib(*command, remedy, "out=right")
    assert results(Path("right")).accuracy.tolist() == [1] and "another order" not in capsys.readouterr().err
