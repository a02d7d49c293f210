"""A stored run's settings, under the overrides that the user has just typed."""

from collections.abc import Sequence
from typing import Any

from hydra.core.hydra_config import HydraConfig

HARDWARE = {"accelerator", "devices", "num_nodes"}


def overridden() -> list[str]:
    """The keys on the command line."""
    return [override.partition("=")[0].lstrip("+") for override in HydraConfig.get().overrides.task]


def with_stored(values: dict[str, Any], stored: dict[str, Any], groups: Sequence[str]) -> dict[str, Any]:
    """The command's `values`, with these `groups` taken from `stored` wherever the command line does not set them."""
    merged = values | {group: stored[group] for group in groups}
    # A run goes on wherever it is now, not on the hardware where it began.
    merged["trainer"] = merged["trainer"] | {key: values["trainer"][key] for key in HARDWARE}
    for group, *keys in (key.split(".") for key in overridden()):
        if group in groups:
            merged[group] = merged[group] | {keys[0]: values[group][keys[0]]} if keys else values[group]
    return merged
