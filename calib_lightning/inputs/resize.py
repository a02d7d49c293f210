"""What the data and the models must agree on."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Resize:
    """How a model wants a photograph resized and cropped."""

    size: int | None = None  # None adapts to the data.
    crop: float = 1.0  # The share of the short side that the centre crop keeps.
    interpolation: str = "bilinear"
    squash: bool = False  # Whether the resize gives up the aspect ratio.
