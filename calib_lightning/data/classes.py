"""Numbering a data set's classes as a model's outputs are numbered."""

import re
from collections import Counter
from dataclasses import replace

import numpy as np

from calib_lightning.base import UserError, did_you_mean, quote_names
from calib_lightning.data.sources import DatasetParts
from calib_lightning.tables import match_names


def class_names_of_parts(dataset: DatasetParts) -> list[str]:
    """Return the data set's classes, which all its parts share."""
    return next(iter(dataset.values())).classes


def renumber_as_model(dataset: DatasetParts, labels: list[str], must_fit: bool) -> DatasetParts:
    """Renumber the classes as the outputs of a model that calls them `labels`.

    With `must_fit`, the data may have only some of the model's classes, by name or by number, and any other is refused.
    Without it, data whose classes are not exactly the model's stays as it is.
    """
    names = class_names_of_parts(dataset)
    label_counts = Counter(labels)
    classes = [f"{label} ({place})" if label_counts[label] > 1 else label for place, label in enumerate(labels)]
    places = match_names(names, classes)  # −1 where there is no match.
    if not must_fit:
        has_same_classes = sorted(places) == list(range(len(labels)))
        return _relabelled(dataset, places, classes) if has_same_classes else dataset
    if max(places) < 0 and all(name.isdecimal() and int(name) < len(labels) for name in names):
        places = [int(name) for name in names]
    if -1 in places:
        unknown = names[places.index(-1)]
        raise UserError(
            f"the data has the class {unknown!r}, and the model's labels are {quote_names(classes, 4)}: rename it, or "
            f"list the data's names for all of the model's outputs in data.classes{did_you_mean(unknown, classes)}"
        )
    return _relabelled(dataset, places, classes)


def renumber_as_listed(dataset: DatasetParts, classes: list[str]) -> DatasetParts:
    """Return the same images with labels that index `classes`, some of which the data may lack."""
    names = class_names_of_parts(dataset)
    places = match_names(names, classes)
    if -1 in places:
        raise UserError(f"the data has the class '{names[places.index(-1)]}', which is not in data.classes")
    return _relabelled(dataset, places, classes)


def has_wordnet_ids(dataset: DatasetParts) -> bool:
    """Tell whether every class is named by one of ImageNet's WordNet ids, such as n01440764."""
    names = class_names_of_parts(dataset)
    return all(re.fullmatch(r"n\d{8}", name) for name in names) and set(names) <= set(_wordnet_ids())


def renumber_as_imagenet(dataset: DatasetParts) -> DatasetParts:
    """Renumber classes that are named by WordNet id or by number as ImageNet's 1,000.

    The Hub's copy has all 1,000 in that order already, named in words, and stays as it is.
    """
    wordnet_ids = _wordnet_ids()
    names = class_names_of_parts(dataset)
    label_of = {key: label for label, name in enumerate(wordnet_ids) for key in (name, str(label), f"{label:03}")}
    if not (unknown := [name for name in names if name not in label_of]):
        return _relabelled(dataset, [label_of[name] for name in names], wordnet_ids)
    if len(names) == len(wordnet_ids) and names != sorted(names):  # Sorted words would be folders, in another order.
        return dataset
    raise UserError(
        f"'{unknown[0]}' is neither one of ImageNet's WordNet ids nor a number below 1,000: use data=folder"
    )


def _wordnet_ids() -> list[str]:
    """Return the ids of ImageNet's 1,000 classes, in the order of their labels."""
    from timm.data import ImageNetInfo  # It takes seconds to import, and most runs need none of it.

    return list(ImageNetInfo().label_names())


def _relabelled(dataset: DatasetParts, new_labels: list[int], classes: list[str]) -> DatasetParts:
    """Return the data set with these `classes`, and with `new_labels[k]` wherever it had the label k."""
    return {
        part: replace(source, labels=np.array(new_labels)[source.labels], classes=classes)
        for part, source in dataset.items()
    }
