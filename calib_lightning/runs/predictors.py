"""What the records say about a predictor."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

from calib_lightning.runs.upgrade import predictor_fields_from_name

BASELINE_NAMES = ("sgd", "adam", "best_member")  # The predictors that others are measured against.
ADAPT = "adapt"  # The `calibrator` of a predictor that is adapted to each set of test images.
DECLINED = "declined"  # In the column `adaptation`, where it moved nothing.


@dataclass(frozen=True)
class PredictorInfo:
    """A predictor's entry in the records: its names, its digest and where it comes from."""

    name: str  # As tables, figures and bundles show it.
    digest: str  # Of its weights and of every setting that changes its answers.
    metadata: dict[str, float] = field(default_factory=dict)  # Members, scale, temperature and the like.
    warnings: list[str] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)  # The `method.*` that bear on it, as they were given.
    passes: int | None = None  # Through a network, for each image.
    training_seconds: float | None = None  # Of all the stages that it needs.
    method: str = ""  # Such as "swagbm". By default, its name.
    variant: list[int] = field(default_factory=list)  # Tells a run's predictors of one method apart.
    calibrator: str = ""  # Such as "temperature".
    is_baseline: bool = False  # Whether others are measured against it.
    tta: str = ""  # Its test-time augmentation, such as "flip". That is part of its name and its key.
    key: str = ""  # The name that it has without a calibrator and without `name=`, which its files are kept under.

    def __post_init__(self) -> None:
        for name in ("method", "key"):
            object.__setattr__(self, name, getattr(self, name) or self.name)

    @property
    def base_name(self) -> str:
        """The name that it shares with its calibrated variants."""
        return self.name.removesuffix(self._suffix)

    @property
    def is_named(self) -> bool:
        """Whether the user chose its name."""
        return self.base_name != self.key

    @property
    def file_name(self) -> str:
        """The name that its files are kept under, which `name=` does not change."""
        return self.key + self._suffix

    @property
    def _suffix(self) -> str:
        return f"+{self.calibrator}" if self.calibrator else ""

    def named(self, base_name: str) -> Self:
        """Return the entry under another name, which keeps the suffix of its calibrator."""
        return replace(self, name=base_name + self._suffix)

    def augmented(self, tta: str, digest: str) -> Self:
        """Return the entry of its variant with a test-time augmentation, which is never a baseline."""
        return replace(
            self, name=f"{self.name}+{tta}", key=f"{self.key}+{tta}", tta=tta, digest=digest, is_baseline=False
        )

    def calibrated(self, calibrator: str, digest: str, metadata: dict[str, float], warnings: list[str]) -> Self:
        """Return the entry of its variant with a calibrator, which is never a baseline."""
        return replace(
            self,
            name=f"{self.name}+{calibrator}",
            calibrator=calibrator,
            is_baseline=False,
            digest=digest,
            metadata=metadata,
            warnings=warnings,
        )

    @property
    def is_adapted(self) -> bool:
        """Whether it is fitted anew to each set of test images. That takes the place of a calibrator."""
        return self.calibrator == ADAPT

    def stored(self) -> dict[str, Any]:
        """Return the entry as predictors.json holds it, where `metadata` is called `facts`."""
        return {"facts" if key == "metadata" else key: value for key, value in asdict(self).items()}

    @classmethod
    def from_stored(cls, entry: dict[str, Any]) -> Self:
        """Read an entry of predictors.json, in any format."""
        fields = {"metadata" if key == "facts" else key: value for key, value in entry.items()}
        if "method" not in fields:
            fields |= predictor_fields_from_name(entry["name"]) | {"is_baseline": entry["name"] in BASELINE_NAMES}
        return cls(**fields)
