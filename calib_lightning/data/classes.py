"""Numbering a data set's classes as a model's outputs are numbered."""

from dataclasses import replace

import numpy as np

from calib_lightning.base.errors import UserError
from calib_lightning.data.sources import DatasetParts


def class_names(dataset: DatasetParts) -> list[str]:
    return next(iter(dataset.values())).classes


def in_order_of(dataset: DatasetParts, classes: list[str]) -> DatasetParts:
    """The same images, with labels that index `classes`. The data may lack some of those."""
    index = {name: label for label, name in enumerate(classes)}
    if unknown := [name for name in class_names(dataset) if name not in index]:
        raise UserError(f"the data has the class '{unknown[0]}', which is not in data.classes")
    return _relabelled(dataset, [index[name] for name in class_names(dataset)], classes)


def _wordnet_ids() -> list[str]:
    from timm.data import ImageNetInfo  # It takes seconds to import, and most runs need none of it.

    return list(ImageNetInfo().label_names())


def has_wordnet_ids(dataset: DatasetParts) -> bool:
    return set(class_names(dataset)) <= set(_wordnet_ids())


def as_imagenet(dataset: DatasetParts) -> DatasetParts:
    """With all 1,000 classes, from folders named by WordNet id or by number. The Hub's copy has them, in words."""
    ids, names = _wordnet_ids(), class_names(dataset)
    index = {key: label for label, name in enumerate(ids) for key in (name, str(label), f"{label:03}")}
    if not (unknown := [name for name in names if name not in index]):
        return _relabelled(dataset, [index[name] for name in names], ids)
    if len(names) == len(ids) and names != sorted(names):  # Sorted words would be folders, in another order.
        return dataset
    raise UserError(
        f"'{unknown[0]}' is neither one of ImageNet's WordNet ids nor a number below 1,000: use data=folder"
    )


def _relabelled(dataset: DatasetParts, labels: list[int], classes: list[str]) -> DatasetParts:
    return {
        part: replace(each, labels=np.array(labels)[each.labels], classes=classes) for part, each in dataset.items()
    }
