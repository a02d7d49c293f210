"""Bringing what an earlier release stored to the formats of this one, as it is read."""

import re
from pathlib import Path
from typing import Any

from calib_lightning.base import damaged_bundle_error, read_json

FIRST_FORMAT_KEY = "begun_in_format"  # The key in config.yaml for the format that an older run was begun in.
SEPARATE_REFERENCE = "reference.json"  # The file of monitoring statistics beside a bundle.json of format 2.


def upgrade_config(config: dict[str, Any], version: int) -> dict[str, Any]:
    """Return a config of format 1 or 2 in the current format, with the meaning that it had.

    There, null meant no groups, `auto` clipped no pixel, and Parquet files named `eval` or `dev` were not read.
    Class weights changed no answer.
    """
    for group, key in (("data", "group_column"), ("score", "group")):
        if group in config:
            config[group][key] = config[group].get(key) or False
    data = config.get("data", {})
    if data.get("pixel_range") == "auto":
        data["pixel_range"] = "whole"
    if data.get("name") == "parquet":
        data["layout"] = "plain"
    if config.get("training", {}).get("class_weights"):
        config["decision"] = {"costs": False}
    return config | {FIRST_FORMAT_KEY: version}


def read_separate_reference(bundle: Path, digest: str) -> dict[str, Any] | None:
    """Return the `reference` of a manifest of format 2, if the bundle has one for the predictor with this `digest`."""
    if not (path := bundle / SEPARATE_REFERENCE).exists():
        return None
    try:
        index = read_json(path, "reference")
        # It has the mean probabilities in place of the labels' shares, and takes them for the prior too.
        state = {"validated.prior": index["state"]["validated.shares"]} | index["state"]
        return {"files": index["files"], "state": state} if index["predictor"] == digest else None
    except (KeyError, AttributeError, TypeError) as error:
        raise damaged_bundle_error(path) from error


def predictor_fields_from_name(name: str) -> dict[str, Any]:
    """Return the fields that format 1 gave in the name alone, as in `swagbm_5_every_25+temperature`."""
    key, _, calibrator = name.partition("+")
    return {
        "method": re.sub(r"(_\d+)?(_every_(\d+|epoch))?$", "", key),
        "variant": [int(number) for number in re.findall(r"_(\d+)", key)],
        "calibrator": calibrator,
        "key": key,
    }
