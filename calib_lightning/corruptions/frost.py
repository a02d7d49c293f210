"""Frost: a random part of a picture of ice, added to the image. The pictures are drawn here, or are the user's."""

import math
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor
from torch.nn import functional

from calib_lightning.base import PerSampleRNG, UserError, error_in_one_line
from calib_lightning.corruptions.filters import blur_with_gaussian, match_channels
from calib_lightning.corruptions.weather import plasma_fractal

_PANE_LEVELS = 9  # How many times the diamond-square algorithm doubles a drawn pane's side.
_PANE_SIDE = 2**_PANE_LEVELS  # Pixels.
# Each drawn pane's mean colour and number of ferns. Brightness and roughness are set to match the photographs'.
_PANES = (
    ((96, 126, 150), 60),
    ((196, 208, 214), 130),
    ((178, 192, 200), 100),
    ((128, 146, 162), 80),
    ((140, 168, 184), 150),
)


def frost(
    pixels: Tensor, rng: PerSampleRNG, kept: float, added: float, scale: float, photographs: Path | None = None
) -> Tensor:
    """Lay a random part of a picture of ice over each image: x′ = kept · x + added · ice.

    The pictures are resized by `scale`. They are drawn, unless there is a folder of `photographs`.
    """
    height, width = pixels.shape[-2:]
    pictures, room = _frost_pictures(photographs, scale, height, width, pixels.device)
    choice = rng.integers(len(pictures))
    top, left = rng.integers(room[choice], 2).unbind(1)
    ice = pictures.unfold(2, height, 1).unfold(3, width, 1)[choice, :, top, left]
    return pixels.mul_(kept).add_(match_channels(ice, pixels), alpha=added)


def frost_photograph_files(folder: Path) -> list[Path]:
    """Return the photographs of frost in the folder, in name order.

    The benchmark ships a sixth that its generators never pick, so that one is left out.
    """
    files = [path for path in sorted(folder.glob("[!.]*")) if path.suffix.lower() in (".png", ".jpg", ".jpeg")]
    files = [path for path in files if path.stem != "frost6"]
    if not files:
        raise UserError(f"found no PNG or JPEG photograph of frost in {folder}")
    return files


def read_frost_photograph(path: Path) -> Tensor:
    """Return the photograph as float32 [3, H, W] in [0, 255]."""
    try:
        with Image.open(path) as image:
            return torch.tensor(np.asarray(image.convert("RGB"))).permute(2, 0, 1).float()
    except OSError as error:
        raise UserError(f"cannot read the photograph {path}: {error_in_one_line(error)}") from error


@lru_cache(maxsize=4)
def _frost_pictures(
    folder: Path | None, scale: float, height: int, width: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return the pictures, padded to one size [P, 3, H, W], and how far an image can move within each [P, 2]."""
    originals = map(read_frost_photograph, frost_photograph_files(folder)) if folder else _drawn_panes()
    pictures = []
    for picture in originals:
        factor = max(scale, (height + 2) / picture.shape[1], (width + 2) / picture.shape[2])
        pictures.append(functional.interpolate(picture[None], scale_factor=factor, mode="bilinear")[0].round())
    sizes = torch.tensor([picture.shape[1:] for picture in pictures])
    stack = torch.zeros(len(pictures), 3, *sizes.amax(0).tolist())
    for slot, picture in zip(stack, pictures, strict=True):
        slot[:, : picture.shape[1], : picture.shape[2]] = picture
    return stack.to(device), (sizes - torch.tensor([height, width])).to(device)


@lru_cache(maxsize=1)
def _drawn_panes() -> Tensor:
    """Draw feathery crystals over uneven rime, [5, 3, 512, 512]. They are the same in every run."""
    rng = PerSampleRNG(0, torch.arange(len(_PANES)))
    rime = plasma_fractal(rng, _PANE_LEVELS, 1.45)[:, None]
    grain = blur_with_gaussian(rng.normal(1, 1, _PANE_SIDE, _PANE_SIDE), 0.8)
    ferns = torch.stack([_draw_ferns(count, seed) for seed, (_, count) in enumerate(_PANES)])[:, None]
    shade = 90 * rime + 42 * grain + 70 * blur_with_gaussian(ferns, 0.6) + 50 * blur_with_gaussian(ferns, 4)
    colours = torch.tensor([colour for colour, _ in _PANES])[..., None, None]
    return (colours + shade - shade.mean((2, 3), keepdim=True)).clamp(0, 255)


def _draw_ferns(count: int, seed: int) -> Tensor:
    """Draw `count` fern-like crystals of random place, size and brightness, as one plane in [0, 1]."""
    canvas = Image.new("L", (_PANE_SIDE, _PANE_SIDE))
    pen = ImageDraw.Draw(canvas)
    for x, y, turn, length, bend, light in PerSampleRNG(seed, torch.arange(count)).uniform(0, 1, 6).tolist():
        root = complex(x, y) * _PANE_SIDE
        heading = math.tau * turn
        for start, end in _fern(root, heading, 40 + 110 * length, 0.12 * (bend - 0.5), depth=2):
            pen.line((start.real, start.imag, end.real, end.imag), fill=int(120 + 135 * light))
    return torch.tensor(np.asarray(canvas)) / 255


def _fern(root: complex, heading: float, length: float, bend: float, depth: int) -> Iterator[tuple[complex, complex]]:
    """Yield the line segments of a fern, with points as complex numbers.

    It is a curved stem whose barbs leave at ice's 60°, on alternate sides, and shorten towards its tip.
    """
    joints = max(1, round(length / 5))
    for joint in range(joints):
        tip = root + length / joints * complex(math.cos(heading), math.sin(heading))
        yield root, tip
        if depth and length > 6:
            barb = 0.3 * length * (1 - joint / joints) * (0.7 + 0.3 * math.sin(joint * heading))
            yield from _fern(tip, heading + (-1) ** joint * math.pi / 3, barb, bend, depth - 1)
        root = tip
        heading += bend
