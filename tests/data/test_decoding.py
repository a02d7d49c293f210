"""Pixels are what a viewer shows, and what passes the scan can be read."""

import struct
from pathlib import Path

import numpy as np
import pytest
from helpers import TINY, job_in
from PIL import Image, ImageOps

from calib_lightning import load
from calib_lightning.data import FileSource, Preprocessing, scan_images

GREY = np.random.default_rng(0).integers(256, size=(16, 24), dtype=np.uint8)


def source(name):
    return FileSource(np.zeros(1, int), [], Path(), [name])


def read(name, channels=1, page=None):
    """At the size that the scan finds."""
    found = scan_images(source(name), np.arange(1), page=page)
    assert not found.damaged
    return Preprocessing(channels, *found.size, page=page).read(source(name), 0).permute(1, 2, 0).squeeze().numpy()


def damage(name):
    (sentence,) = scan_images(source(name), np.arange(1)).damaged.values()
    assert name in sentence
    return sentence


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("name", ["a.tif", "lzw.tif", "a.png", "a.jpg"])
def test_every_orientation_is_upright(name, orientation):
    exif, oracle = Image.Exif(), Image.fromarray(GREY)
    exif[274] = oracle.getexif()[274] = orientation
    options = {"lzw.tif": {"compression": "tiff_lzw"}, "a.jpg": {"quality": 100}}.get(name, {})
    Image.fromarray(GREY).save(name, exif=exif, **options)
    np.testing.assert_allclose(read(name), np.asarray(ImageOps.exif_transpose(oracle)), atol=2)


def test_a_tag_of_an_unusual_type_does_no_harm():
    entries = [(274, 3, 1, struct.pack("<HH", 6, 0)), (282, 2, 3, b"96\0\0")]  # The resolution is text.
    table = b"".join(struct.pack("<HHI", *each[:3]) + each[3] for each in entries)
    Image.fromarray(GREY).save(
        "a.jpg", quality=100, exif=b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + table + bytes(4)
    )
    np.testing.assert_allclose(read("a.jpg"), np.rot90(GREY, -1), atol=2)


@pytest.mark.parametrize("name", ["stack.tif", "film.gif", "film.png"])
def test_several_pages_are_a_question(name):
    first, *others = (Image.fromarray(each) for each in (GREY, 255 - GREY, GREY // 2))
    first.save(name, save_all=True, append_images=others)
    assert "3 pages" in damage(name) and "data.page" in damage(name)
    np.testing.assert_array_equal(read(name, page=1), 255 - GREY)


def test_a_thumbnail_and_a_phones_second_picture_are_no_pages():
    image = Image.fromarray(GREY)
    image.save("a.tif", save_all=True, append_images=[image.reduce(4)])
    image.save("a.jpg", "MPO", save_all=True, append_images=[image], quality=100)
    for name in ("a.tif", "a.jpg"):
        np.testing.assert_allclose(read(name), GREY, atol=2)


@pytest.mark.parametrize("kind", [np.uint8, np.uint16])
def test_white_may_be_zero_at_any_depth(kind):
    Image.fromarray(GREY.astype(kind) * (np.iinfo(kind).max // 255)).save(path := Path("a.tif"))
    black_is_zero, white_is_zero = (struct.pack("<HHIH", 262, 3, 1, each) for each in (1, 0))
    path.write_bytes(path.read_bytes().replace(black_is_zero, white_is_zero))
    np.testing.assert_array_equal(read("a.tif"), 255 - GREY)


def test_infrared_is_no_alpha_but_a_cutout_is():
    colours = np.stack([GREY, GREY // 2, GREY // 3], 2)
    Image.fromarray(np.dstack([colours, GREY[::-1]])).save("field.tif")
    Image.fromarray(np.dstack([colours, np.uint8(255) * (GREY > 60)])).save("cutout.tif")
    np.testing.assert_array_equal(read("field.tif", 3), colours)
    np.testing.assert_array_equal(read("cutout.tif", 3), np.where(GREY[..., None] > 60, colours, 255))


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["avif", "jpg", "png", "tif", "webp", "gif", "bmp"])
def test_a_damaged_file_is_named_by_the_scan_or_else_can_be_read(suffix):
    generator, name, named = np.random.default_rng(0), f"a.{suffix}", 0
    Image.fromarray(GREY).convert("RGB").save(name)
    whole = Path(name).read_bytes()
    for start in generator.integers(len(whole), size=40):
        Path(name).write_bytes(whole[:start] + [b"", bytes(len(whole) - start)][start % 2])
        if scan_images(source(name), np.arange(1)).damaged:
            named += bool(damage(name))
        else:
            assert Preprocessing(3, 8, 8).read(source(name), 0).shape == (3, 8, 8)
    assert named


def write_cells(floor, hot=None):
    generator = np.random.default_rng(0)
    for number in range(60):
        pixels = floor + generator.integers(0, 60, (16, 16)).astype(np.uint16)
        pixels[4:12, 4:12] += 150 * (number % 2)
        if hot and number % 15 == 0:
            pixels[0, 0] = hot
        Path("data", "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(f"data/{'ab'[number % 2]}/{number}.png")


@pytest.mark.parametrize(("floor", "hot"), [(0, 65535), (30_000, None), (0, None)])
def test_a_faint_signal_keeps_its_grey_levels(tmp_path, floor, hot):
    write_cells(floor, hot)
    images = job_in(tmp_path, *TINY, "data=folder", "data.root=data")[1].splits.train
    assert np.ptp(np.quantile(images.at_once().numpy(), [0.01, 0.99])) > 128


def test_a_bundle_keeps_its_page(calib, refusal):
    for number in range(30):
        first, second = (
            Image.fromarray(each)
            for each in np.random.default_rng(number).integers(256, size=(2, 8, 8), dtype=np.uint8)
        )
        Path("data", "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        first.save(path := f"data/{'ab'[number % 2]}/{number}.tif", save_all=True, append_images=[second])
    study = [*TINY, "method=sgd", "trainer.max_epochs=1", "data=folder", "data.root=data", "report.resamples=0"]
    assert "data.page=0" in refusal(*study)
    for page, expected in enumerate((first, second)):
        calib(*study, f"data.page={page}", f"out={page}")
        np.testing.assert_allclose(255 * load(f"{page}/bundles/sgd").read(path)[0, 0], np.asarray(expected), atol=1e-3)


def test_a_bundle_takes_doubles_and_names_the_wrong_order_of_axes():
    bundle = load(Path(__file__).parents[1] / "pinned/format2/runs/folder/bundles/sgd")
    pixels = bundle.read(Image.fromarray(GREY))
    assert bundle(pixels.double()).equal(bundle(pixels))
    with pytest.raises(ValueError, match="permute"):
        bundle(pixels.permute(0, 2, 3, 1))
