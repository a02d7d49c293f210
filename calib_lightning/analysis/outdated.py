"""What a run from an earlier release may rest on that is now known to be wrong."""

from collections.abc import Iterator

from calib_lightning.store.conditions import CLEAN
from calib_lightning.store.predictors import PredictorInfo
from calib_lightning.store.run import RunFolder

_USERS_DATA = ("folder", "csv", "parquet")
_COLDEST = 0.2  # A temperature.
_AGAIN = "Type its command again with another out=."


def outdated(run: RunFolder, predictor: PredictorInfo) -> Iterator[str]:
    """Yields a sentence on each such thing, with what to type."""
    config = run.read_config()
    if "made_by" in config or not run.has_earlier_defaults():
        return
    if config["data"]["name"] in _USERS_DATA and config["data"].get("duplicates", "keep") == "keep":
        yield (
            "An earlier release made these splits, and did not keep copies together. If the images have any, the "
            f"figures are too good and no guarantee holds. {_AGAIN}"
        )
    was_half = run.records.load(predictor, CLEAN).notes.get("precision") == "bf16-mixed"
    if run.first_format() == 1 and config["training"].get("augmix") and was_half:
        yield f"An earlier release trained it with AugMix in bfloat16, which spoilt the rotated images. {_AGAIN}"
    if (temperature := predictor.metadata.get("temperature", 1)) < _COLDEST:
        yield f"An earlier release gave it a temperature of {temperature:.2g}, which makes a mistake ruinous. {_AGAIN}"
