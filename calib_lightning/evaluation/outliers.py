"""`ood=`: images of another data set, which a predictor should be unsure about."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from calib_lightning.base.errors import UserError
from calib_lightning.data.catalogue import DataSettings, Location, find_images
from calib_lightning.data.sampling import order_for_testing
from calib_lightning.data.sources import testing_part
from calib_lightning.data.splits import Splits, like
from calib_lightning.evaluation.conditions import EvaluationSet
from calib_lightning.store.conditions import Condition


def outlier_sets(sets: dict[str, Location], data: DataSettings, splits: Splits) -> Iterator[EvaluationSet]:
    """Each set's test part, or all of it if it has none, brought to the shape of the run's images."""
    for name, location in sets.items():
        if not re.fullmatch(r"\w+", name, re.ASCII):
            raise UserError(f"ood.{name}: name a set with letters, digits and underscores")
        if (location.name, location.root) == (data.name, data.root):
            raise UserError(f"ood.{name} is the data that the model was trained on")
        source = testing_part(find_images(location, f"ood.{name}"))
        rows = order_for_testing(source, data.split_seed)[: data.limit_test]
        images, _ = like(splits.test, source, rows, data.pixel_range, data.skip_damaged)
        # A fresh copy is loaded for the evaluation, so that its decoded pixels go when that ends.
        yield EvaluationSet.of_files(Condition(f"ood_{name}", source="ood"), images, partial(replace, images))
