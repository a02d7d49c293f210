"""`data=custom`: images from the user's own code, as a Dataset, a dict of them or a LightningDataModule."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader, Subset, SubsetRandomSampler

from calib_lightning.base import TARGET, UserError, call_target, expecting_of_user_code, seeded
from calib_lightning.data.datasets import TorchData, read_dataset_parts
from calib_lightning.data.sources import DatasetParts

_HOOKS_BY_PART = {"train": "train_dataloader", "validation": "val_dataloader", "test": "test_dataloader"}


def read_custom_data(config: dict[str, Any], root: Path | None, key: str) -> DatasetParts:
    """Call the target, and read its images into memory. `key` is the group of settings that messages name.

    It is seeded, so that a random split or transform gives the same images each time. A single Dataset's attribute
    `groups`, if it has one, names each item's group.
    """
    with seeded(0):
        data = call_target(config, key, **({"root": str(root)} if root else {}))
        expected = f"{key}.{TARGET}={config[TARGET]} must give a Dataset, a dict of them or a LightningDataModule"
        with expecting_of_user_code(expected):
            if hasattr(data, "train_dataloader"):
                data = _parts_of_data_module(data)
            if not isinstance(data, Mapping):
                return read_dataset_parts(_as_dataset(data), getattr(data, "groups", None))
            return read_dataset_parts(
                {"validation" if name == "val" else name: _as_dataset(data[name]) for name in data}
            )


def _parts_of_data_module(module: Any) -> dict[str, TorchData]:
    """Return the loaders that a LightningDataModule defines, by part."""

    def is_defined(hook: str) -> bool:  # Lightning's own versions only raise an error.
        return not getattr(getattr(module, hook), "__qualname__", "").startswith("DataHooks.")

    module.prepare_data()
    parts = {}
    for part, hook in _HOOKS_BY_PART.items():
        if is_defined(hook):
            if part != "validation":  # That comes with the training part.
                module.setup("fit" if part == "train" else "test")
            parts[part] = getattr(module, hook)()
    return parts


def _as_dataset(data: Any) -> TorchData:
    """Return each of a loader's images once and in order, whatever its sampler repeats, shuffles or drops."""
    if isinstance(data, list | tuple) and data and isinstance(data[0], DataLoader):
        raise UserError("it gave several loaders for one part")
    if not isinstance(data, DataLoader):
        return data
    if isinstance(data.sampler, SubsetRandomSampler):  # Loaders of one data set may differ in this alone.
        return Subset(data.dataset, sorted(map(int, data.sampler.indices)))
    return data.dataset
