"""What was measured of an exported bundle. Its model card is made from this, so it holds no private name."""

from typing import Literal

from pydantic import Field

from calib_lightning.base import Settings


class Estimate(Settings):
    """A figure with its 95% interval."""

    value: float
    low: float
    high: float


class WeakSpot(Settings):
    """The condition or slice, of one kind, where a rate is lowest."""

    place: str  # In words, such as "the worst of 3 slices".
    rate: str
    images: int
    estimate: Estimate


class RunAdvice(Settings):
    """What the run that made a predictor said of it."""

    advice: Literal["ship", "not_yet", "do_not_ship"]
    sentences: list[str]


class Evidence(Settings):
    """A predictor's figures under its thresholds, and the images behind them."""

    # A run's test images or out-of-fold answers, or the new holdout of `task=calibrate` or of an int8 file.
    images: Literal["test", "out_of_fold", "holdout"]
    data_set: str | None = None  # Only a public one is named.
    class_counts: list[int]
    unknown_count: int = 0  # The images of a class that the model lacks.
    groups: int | None = None
    positive: list[int]  # The classes that a sensitivity is about.
    figures: dict[str, Estimate]
    weak_spots: list[WeakSpot] = Field(default_factory=list)
    training_images: int | None = None
    run_warnings: int = 0  # Their words may name files and columns.
    advice: RunAdvice | None = None  # For a new holdout, it was given before that, for other thresholds.
