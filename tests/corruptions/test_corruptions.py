"""Each corruption against its definition, written plainly with SciPy, Pillow and colorsys in float64."""

import colorsys
import io
import itertools

import numpy as np
import pytest
import torch
from helpers import to_pil
from PIL import Image
from scipy import ndimage, stats

from calib_lightning.base import PerSampleRNG, derive_seed
from calib_lightning.corruptions import ALL_CORRUPTIONS, COMMON_CORRUPTIONS, EXTRA_CORRUPTIONS, corrupt
from calib_lightning.corruptions.blur import glass_sources
from calib_lightning.corruptions.spatter import canny, distance_to, equalise
from calib_lightning.corruptions.weather import plasma_fractal

UNRANDOM = {"defocus_blur", "zoom_blur", "gaussian_blur", "brightness", "contrast", "pixelate", "jpeg_compression"}
UNRANDOM |= {"saturate"}


def pictures(count=3, shape=(3, 32, 40), seed=0):
    """Smooth shapes with fine grain, and a black and a grey pixel."""
    generator = np.random.default_rng(seed)
    smooth = ndimage.gaussian_filter(generator.normal(size=(count, *shape)), (0, 0.7, 3, 3))
    pixels = np.clip(128 + 60 * smooth / smooth.std() + generator.normal(0, 8, smooth.shape), 0, 255)
    pixels[..., 0, :2] = 0, 90
    return torch.from_numpy(pixels.astype(np.uint8))


def flat(level, count=40, shape=(3, 32, 32)):
    return torch.full((count, *shape), level, dtype=torch.uint8)


def assert_matches(name, severity, definition, images=None, exact=0.99, **options):
    """`definition` maps one image, float64 [C, H, W], and the `PerSampleRNG` that it is given, to the result."""
    images = pictures() if images is None else images
    ours = corrupt(images, name, severity, **options).numpy()
    for row, image in enumerate(images.double().numpy()):
        rng = PerSampleRNG(derive_seed(0, name, severity), torch.tensor([row]))
        error = np.abs(ours[row] - np.floor(np.clip(definition(image, rng), 0, 255) + 1e-3))  # The documented margin.
        assert error.max() <= 1 and (error == 0).mean() >= exact


def test_the_benchmarks_names():
    assert (len(COMMON_CORRUPTIONS), EXTRA_CORRUPTIONS) == (
        15,
        ("speckle_noise", "gaussian_blur", "spatter", "saturate"),
    )


@pytest.mark.parametrize("name", ALL_CORRUPTIONS)
def test_any_shape_at_any_severity(name):
    shapes = (1, 8, 8), (3, 9, 31), (1, 28, 28), (3, 100, 87)
    for shape, severity, constants in itertools.product(shapes, range(1, 6), ("cifar", "imagenet")):
        images = pictures(2, shape)
        corrupted = corrupt(images, name, severity, constants=constants)
        assert (corrupted.shape, corrupted.dtype) == (images.shape, torch.uint8)
        assert torch.equal(images, pictures(2, shape))
        assert corrupted.float().std() > 0  # A NaN would have become a flat black.
    assert not torch.equal(corrupted, images)
    assert corrupt(images[:0], name, 1).shape == (0, *shape)
    assert corrupt(flat(0, 1), name, 5).float().mean() < 160


@pytest.mark.parametrize("name", ALL_CORRUPTIONS)
def test_an_images_bytes_depend_on_the_seed_and_its_id_alone(name):
    images, state = pictures(7), torch.get_rng_state()
    whole = corrupt(images, name, 3, seed=1)
    assert torch.equal(state, torch.get_rng_state())
    with torch.autocast("cpu"):
        assert torch.equal(corrupt(images.to(memory_format=torch.channels_last), name, 3, seed=1), whole)
    assert torch.equal(corrupt(images, name, 3, seed=2), whole) == (name in UNRANDOM)
    assert torch.equal(*corrupt(images[[0, 0]], name, 3)) == (name in UNRANDOM)
    # Libraries round sums differently at different sizes, which may move a rare value across a whole number.
    for rows in ([4], [6, 2, 3]):
        difference = (corrupt(images[rows], name, 3, seed=1, ids=rows).int() - whole[rows]).abs()
        assert difference.max() <= 1 and difference.float().mean() < 1e-3


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", ALL_CORRUPTIONS)
def test_a_gpu_gives_the_cpus_images(name):
    images = pictures(8)
    on_gpu = corrupt(images.cuda(), name, 3)
    assert on_gpu.is_cuda and torch.equal(on_gpu, corrupt(images.cuda(), name, 3))
    assert (on_gpu.cpu().int() - corrupt(images, name, 3)).abs().float().mean() < 0.05


def test_chance_is_uniform_and_independent():
    rng = PerSampleRNG(0, torch.arange(300))
    first, second = rng.uniform(0, 1, 300).numpy(), rng.uniform(0, 1, 300).numpy()
    other_seed = PerSampleRNG(1, torch.arange(300)).uniform(0, 1, 300).numpy()
    for other in (second, other_seed, np.roll(first, 1, 0), np.roll(first, 1, 1), first.T - np.diag(first.diagonal())):
        assert stats.chisquare(np.histogram2d(first.ravel(), other.ravel(), 8)[0].ravel()).pvalue > 1e-3
    assert stats.kstest(rng.normal(2, 300).ravel(), "norm", args=(0, 2)).pvalue > 1e-3
    assert stats.chisquare(rng.integers(7, 300).ravel().bincount()).pvalue > 1e-3


@pytest.mark.parametrize(("side", "std"), [(32, 0.08), (84, 0.08), (85, 0.18)])
def test_gaussian_noise_follows_the_image_size_and_is_truncated(side, std):
    images = flat(128, 200_000 // side**2, (3, side, side))
    noisy = corrupt(images, "gaussian_noise", 3).double()
    assert (noisy.mean(), noisy.std()) == (pytest.approx(127.5, abs=0.2), pytest.approx(255 * std, rel=0.01))
    assert corrupt(images, "gaussian_noise", 3, constants="cifar").double().std() == pytest.approx(20.4, rel=0.01)


def test_speckle_noise_is_proportional():
    spreads = [corrupt(flat(level), "speckle_noise", 2).double().std() for level in (0, 50, 150)]
    np.testing.assert_allclose(spreads, [0, 5, 15], rtol=0.01)


@pytest.mark.parametrize(
    ("constants", "photons", "level"), [("cifar", 50, 51), ("cifar", 50, 255), ("imagenet", 3, 85)]
)
def test_shot_noise_is_poisson(constants, photons, level):
    noisy = corrupt(flat(level), "shot_noise", 5, constants=constants).numpy()
    counts = np.arange(photons)
    below = [(noisy <= count * 255 // photons).mean() for count in counts]
    np.testing.assert_allclose(below, stats.poisson.cdf(counts, level / 255 * photons), atol=0.005)


def test_impulse_noise_hits_channels_one_by_one():
    noisy = corrupt(flat(100), "impulse_noise", 5).numpy()
    assert [(noisy == level).mean() for level in (0, 100, 255)] == pytest.approx([0.035, 0.93, 0.035], abs=0.002)
    assert (noisy == 100).all(1).mean() == pytest.approx(0.93**3, abs=0.01)


@pytest.mark.parametrize(
    "name", ["defocus_blur", "glass_blur", "motion_blur", "zoom_blur", "gaussian_blur", "contrast"]
)
def test_a_flat_image_stays_flat(name):
    assert all((corrupt(flat(level, 2), name, 4) == level).all() for level in (1, 200, 255))


@pytest.mark.parametrize(("constants", "sigma"), [("cifar", 1), ("imagenet", 6)])
def test_gaussian_blur(constants, sigma):
    def definition(image, _):
        return ndimage.gaussian_filter(image, (0, sigma, sigma), mode="nearest")

    assert_matches("gaussian_blur", 5, definition, constants=constants)


@pytest.mark.parametrize(
    ("constants", "severity", "radius", "softening"),
    [
        ("cifar", 2, 0.4, 0.5),
        ("cifar", 4, 1, 0.2),
        ("imagenet", 3, 6, 0.5),
        ("imagenet", 4, 8, 0.5),
        ("imagenet", 5, 10, 0.5),
    ],
)
def test_defocus_blur(constants, severity, radius, softening):
    line = np.arange(-max(8, radius), max(8, radius) + 1)
    disc = 1.0 * (np.add.outer(line**2, line**2) <= radius**2)
    kernel = ndimage.gaussian_filter(disc / disc.sum(), softening, mode="mirror", radius=1 if radius <= 8 else 2)
    assert_matches(
        "defocus_blur",
        severity,
        lambda image, _: ndimage.correlate(image, kernel[None], mode="mirror"),
        constants=constants,
    )


def streaked(image, radius, sigma, degrees):
    weights = np.exp(-0.5 * (np.arange(2 * radius + 1) / sigma) ** 2)
    direction = np.array([0, np.sin(np.deg2rad(degrees)), np.cos(np.deg2rad(degrees))])
    taps = [ndimage.shift(image, -np.ceil(i * direction - 0.5), order=0, mode="nearest") for i in range(len(weights))]
    return np.average(taps, axis=0, weights=weights)


@pytest.mark.parametrize(("constants", "radius", "sigma"), [("cifar", 9, 2.5), ("imagenet", 20, 15)])
def test_motion_blur(constants, radius, sigma):
    def definition(image, rng):
        return streaked(image, radius, sigma, rng.uniform(-45, 45).item())

    assert_matches("motion_blur", 5, definition, constants=constants)


def zoomed(image, factor):
    size = np.array(image.shape[1:])
    kept = np.ceil(size / factor).astype(int)
    top, left = (size - kept) // 2
    large = ndimage.zoom(
        image[:, top : top + kept[0], left : left + kept[1]], (1, factor, factor), order=1, mode="nearest"
    )
    top, left = (large.shape[1:] - size) // 2
    return large[:, top : top + size[0], left : left + size[1]]


@pytest.mark.parametrize(
    ("constants", "factors"), [("cifar", np.arange(1, 1.26, 0.01)), ("imagenet", np.arange(1, 1.31, 0.03))]
)
def test_zoom_blur(constants, factors):
    def definition(image, _):
        return np.mean([image, *(zoomed(image, factor) for factor in factors)], axis=0)

    assert_matches("zoom_blur", 5, definition, constants=constants)


def walked(image, offsets, reach):
    """The benchmark's walk over the pixels, one copy at a time."""
    image = image.copy()
    for y in range(image.shape[1] - reach, reach, -1):
        for x in range(image.shape[2] - reach, reach, -1):
            image[:, y, x] = image[:, y + offsets[0, y, x], x + offsets[1, y, x]]
    return image


@pytest.mark.parametrize("reach", [1, 2, 3, 4])
def test_glass_copies_as_the_sequential_walk_does(reach):
    offsets = torch.randint(-reach, reach, (2, 2, 40, 50), generator=torch.Generator().manual_seed(reach))
    places = np.arange(40 * 50).reshape(1, 40, 50)
    for ours, each in zip(glass_sources(offsets, reach), offsets.numpy(), strict=True):
        np.testing.assert_array_equal(ours, walked(places, each, reach).ravel())


def test_glass_blur():
    def definition(image, rng):
        image = np.floor(ndimage.gaussian_filter(image, (0, 1, 1), mode="nearest") + 1e-3)
        for _ in range(3):
            image = walked(image, rng.integers(4, 2, *image.shape[1:])[0].numpy() - 2, 2)
        return ndimage.gaussian_filter(image, (0, 1, 1), mode="nearest")

    assert_matches("glass_blur", 3, definition, constants="imagenet")


def test_snow():
    def definition(image, rng):
        noise = np.zeros((1, 32, 40))
        noise[:, 6:25, 8:31] = 0.15 + rng.normal(0.3, 19, 23).numpy()  # All that a zoom of 1.75 shows.
        flakes = zoomed(noise, 1.75)
        flakes = np.floor(255 * np.where(flakes < 0.55, 0, flakes).clip(0, 1))
        flakes = np.floor(streaked(flakes, 10, 4, rng.uniform(-135, -45).item()))
        grey = np.tensordot([0.299, 0.587, 0.114], image, 1)
        return 0.9 * image + 0.1 * np.maximum(image, 1.5 * grey + 127.5) + flakes + flakes[:, ::-1, ::-1]

    assert_matches("snow", 3, definition, exact=0.98)


def test_plasma_is_diamond_square():
    rng, heights = PerSampleRNG(0, torch.tensor([0])), np.zeros((16, 16))
    for level, half in enumerate((8, 4, 2, 1)):
        noise = rng.uniform(-1, 1, 3, 2**level, 2**level)[0].numpy() / 2.0 ** (2 * level)
        squares, diamonds = [(1, 1), (1, -1), (-1, 1), (-1, -1)], [(0, 1), (0, -1), (1, 0), (-1, 0)]
        for part, (start, around) in enumerate((((1, 1), squares), ((0, 1), diamonds), ((1, 0), diamonds))):
            for cell in np.ndindex(2**level, 2**level):
                point = (2 * np.array(cell) + start) * half
                neighbours = [heights[tuple((point + half * np.array(step)) % 16)] for step in around]
                heights[tuple(point)] = np.mean(neighbours) + noise[part][cell]
    expected = (heights - heights.min()) / np.ptp(heights)
    np.testing.assert_allclose(plasma_fractal(PerSampleRNG(0, torch.tensor([0])), 4, 2.0)[0], expected, atol=1e-6)


def test_fog():
    def definition(image, rng):
        haze = plasma_fractal(rng, 6, 1.75)[0, :32, :40].numpy()
        return 255 * (image / 255 + 1.5 * haze) * (image.max() / 255) / (image.max() / 255 + 1.5)

    assert_matches("fog", 5, definition, pictures() // 2)


def test_frost_adds_a_part_of_one_photograph(tmp_path):
    for name, colour in (("frost1.png", (200, 100, 0)), ("Frost2.JPG", (0, 0, 0)), ("frost6.jpg", (255, 255, 255))):
        Image.new("RGB", (60, 300), colour).save(tmp_path / name)
    frosted = corrupt(flat(100), "frost", 3, frost_photographs=tmp_path)
    assert frosted.flatten(2).unique(dim=2).squeeze().unique(dim=0).tolist() == [[90, 90, 90], [170, 130, 90]]
    with pytest.raises(ValueError, match="no PNG or JPEG"):
        corrupt(flat(100), "frost", 3, frost_photographs=tmp_path / "nothing")


def in_hsv(change):
    def definition(image, _):
        def pixel(rgb):
            return colorsys.hsv_to_rgb(*np.clip(change(*colorsys.rgb_to_hsv(*rgb)), 0, 1))

        return 255 * np.apply_along_axis(pixel, 0, image / 255)

    return definition


def test_brightness_saturation_and_contrast():
    images = pictures(2, (3, 12, 12))
    assert_matches("brightness", 5, in_hsv(lambda h, s, v: (h, s, v + 0.3)), images)
    assert_matches("saturate", 1, in_hsv(lambda h, s, v: (h, 0.3 * s, v)), images)
    assert_matches("saturate", 5, in_hsv(lambda h, s, v: (h, 2.5 * s + 0.2, v)), images)
    assert_matches("contrast", 5, lambda image, _: 0.15 * image + 0.85 * image.mean((1, 2), keepdims=True), images)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(("severity", "share", "quality"), [(1, 0.95, 80), (4, 0.75, 50), (5, 0.65, 40)])
def test_pixelate_and_jpeg_are_pillows(channels, severity, share, quality):
    def through(change):
        return lambda image, _: np.atleast_3d(change(to_pil(image.astype(np.uint8)))).transpose(2, 0, 1)

    def pixelated(image):
        return image.resize((int(40 * share), int(32 * share)), Image.BOX).resize((40, 32), Image.BOX)

    def compressed(image):
        image.save(file := io.BytesIO(), "JPEG", quality=quality)
        return Image.open(file)

    images = pictures(shape=(channels, 32, 40))
    assert_matches("pixelate", severity, through(pixelated), images, exact=1)
    assert_matches("jpeg_compression", severity, through(compressed), images, exact=1)


def test_elastic_transform():
    def definition(image, rng):
        corners = np.array([[30, 26], [30, 6], [10, 6]])  # (x, y) around the centre (20, 16)
        moved = corners + rng.uniform(-1.6, 1.6, 3, 2)[0].numpy()
        forward = np.linalg.solve(np.c_[corners, np.ones(3)], np.c_[moved, np.ones(3)])
        ys, xs = np.indices((32, 40))
        x, y, _ = np.tensordot(np.linalg.inv(forward).T, [xs, ys, np.ones_like(xs)], 1)
        noise = rng.uniform(-1, 1, 2, 32, 40)[0].double().numpy()
        dx, dy = 3.2 * ndimage.gaussian_filter(noise, (0, 1.28, 1.28), mode="reflect", truncate=3)
        warped = [ndimage.map_coordinates(plane, [y, x], order=1, mode="mirror") for plane in image]
        return np.array([ndimage.map_coordinates(p, [ys + dy, xs + dx], order=1, mode="reflect") for p in warped])

    assert_matches("elastic_transform", 4, definition)


def test_mud():
    def definition(image, rng):
        liquid = ndimage.gaussian_filter(0.65 + rng.normal(0.1, 32, 40)[0].double().numpy(), 0.5, mode="nearest")
        cover = ndimage.gaussian_filter(1.0 * (liquid > 0.68), 0.6, mode="nearest")
        cover[cover < 0.8] = 0
        return image * (1 - cover) + cover * np.array([63, 42, 20])[:, None, None]

    assert_matches("spatter", 5, definition)


def test_the_steps_of_shading_water():
    steps = torch.zeros(1, 1, 12, 20)
    steps[..., 5:] = 20  # A gradient of 80 is weak, and survives only where it joins a strong one.
    assert not canny(steps, 50, 150).any()
    steps[..., 5:] += torch.arange(12.0)[:, None] * 2
    assert canny(steps, 50, 150)[0, 0].nonzero().tolist() == [[row, 5] for row in range(12)]

    marked = torch.rand(1, 1, 30, 70, generator=torch.Generator().manual_seed(0)) < 0.002
    expected = ndimage.distance_transform_edt(~marked[0, 0].numpy()).clip(max=20)
    np.testing.assert_allclose(distance_to(marked)[0, 0], expected, rtol=1e-6)
    assert equalise(torch.tensor([[[[3.0, 3, 5, 9, 9, 9, 20]]]])).ravel().tolist() == [0, 0, 51, 204, 204, 204, 255]


def test_water_only_adds_pale_turquoise():
    added = (corrupt(flat(60), "spatter", 3).int() - 60).flatten(2)
    assert added.min() == 0 and added.amax(2).unique(dim=0).tolist() == [[87, 119, 119]]


@pytest.mark.parametrize(
    ("images", "arguments", "message"),
    [
        (torch.rand(1, 3, 8, 8), {}, "torch.uint8 tensor .* got torch.float32"),
        (np.zeros((1, 3, 8, 8), np.uint8), {}, "got ndarray"),
        (flat(0, 1, (32, 32, 3)), {}, r"\[N, 1 or 3, H, W\]; got \[1, 32, 32, 3\]"),
        (flat(0, 1, (3, 7, 32)), {}, "8 to 4096 pixels; got 7×32"),
        (flat(0, 1), {"name": "jpeg"}, "no corruption 'jpeg'.* jpeg_compression"),
        (flat(0, 1), {"severity": 0}, "severity must be"),
        (flat(0, 1), {"constants": "mnist"}, "constants must be"),
        (flat(0, 2), {"ids": [1]}, "as many ids"),
    ],
)
def test_bad_input(images, arguments, message):
    with pytest.raises(ValueError, match=message):
        corrupt(images, **{"name": "fog", "severity": 1} | arguments)
