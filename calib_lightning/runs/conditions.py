"""The conditions that a predictor is tested under."""

import re
from dataclasses import asdict, dataclass

from calib_lightning.base import digest


@dataclass(frozen=True, order=True)
class Condition:
    """What was done to the test images. The fields are columns of results.csv."""

    shift: str = "clean"
    severity: int = 0
    attack: str = "none"
    epsilon: float = 0.0
    threat: str = "none"
    steps: int = 0  # Of an attack.
    source: str = "none"  # Of a shift: "generated", "published", "custom", "test_set", "ood" for outliers, or "split".
    constants: str = "none"  # Of a generated corruption: "cifar" or "imagenet".

    @property
    def is_outlier(self) -> bool:
        """Whether the images are out of distribution, and so of no class that the model knows."""
        return self.source == "ood"

    @property
    def is_custom(self) -> bool:
        """Whether the shift is a user's own, and so no part of the corruption benchmark."""
        return self.source in ("custom", "test_set")

    @property
    def is_test_set(self) -> bool:
        """Whether the images are a further test set, one of the setting `test_sets`."""
        return self.source == "test_set"

    @property
    def is_split(self) -> bool:
        """Whether the images are not test images at all, but kept back from training to fit thresholds on."""
        return self.source == "split"

    @property
    def key(self) -> str:
        """The name of its files, made of the fields that are not at their default."""
        defaults = asdict(CLEAN)
        key = "-".join(str(value) for name, value in asdict(self).items() if value != defaults[name]) or "clean"
        return key if self.is_outlier else safe_file_name(key)


def safe_file_name(text: str) -> str:
    """Return `text` itself if every file system keeps it apart from other names, or else its start and a digest."""
    if re.fullmatch(r"[a-z0-9][a-z0-9_.+-]{0,99}", text):
        return text
    return "_".join([*re.findall(r"[a-z0-9]+", text.lower()[:40]), digest(text)[:8]])


CLEAN = Condition()
VALIDATION = Condition("validation", source="split")
HOLDOUT = Condition("holdout", source="split")
