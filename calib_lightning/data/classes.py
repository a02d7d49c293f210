"""Numbering a data set's classes as a model's outputs are numbered."""

from collections import Counter
from dataclasses import replace

import numpy as np

from calib_lightning.base import UserError, listed, suggest
from calib_lightning.data.sources import DatasetParts
from calib_lightning.tables import match_names


def class_names(dataset: DatasetParts) -> list[str]:
    return next(iter(dataset.values())).classes


def as_the_model_has_them(dataset: DatasetParts, labels: list[str], must_fit: bool) -> DatasetParts:
    """With the classes of a model whose outputs have these `labels`. If the data has others, it stays as it is."""
    names, counts = class_names(dataset), Counter(labels)
    classes = [f"{label} ({place})" if counts[label] > 1 else label for place, label in enumerate(labels)]
    places = match_names(names, classes)
    if must_fit and max(places) < 0 and all(name.isdecimal() and int(name) < len(labels) for name in names):
        places = list(map(int, names))
    if must_fit and -1 in places:
        unknown = names[places.index(-1)]
        raise UserError(
            f"the data has the class {unknown!r}, and the model's labels are {listed(classes, 4)}: rename it, or list "
            f"the data's names for all of the model's outputs in data.classes{suggest(unknown, classes)}"
        )
    return _relabelled(dataset, places, classes) if must_fit or sorted(places) == [*range(len(labels))] else dataset


def in_order_of(dataset: DatasetParts, classes: list[str]) -> DatasetParts:
    """The same images, with labels that index `classes`. The data may lack some of those."""
    places = match_names(names := class_names(dataset), classes)
    if -1 in places:
        raise UserError(f"the data has the class '{names[places.index(-1)]}', which is not in data.classes")
    return _relabelled(dataset, places, classes)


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
