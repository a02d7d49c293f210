"""Keeping the paths and thumbnails of mistakes with the records, since a report has no images to read."""

import io
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np
from PIL import Image

from calib_lightning.data.images import Images, to_bytes
from calib_lightning.data.sources import FileSource, printable
from calib_lightning.evaluation.conditions import EvaluationSet
from calib_lightning.store.conditions import CLEAN, Condition
from calib_lightning.store.records import Records

_SIDE, _QUALITY = 160, 90


def keep_mistaken(
    records: Records, eval_sets: Iterable[EvaluationSet], pictured: Mapping[Condition, list[int]]
) -> None:
    """`pictured` has the ids that get a thumbnail."""
    for eval_set in eval_sets:
        if (condition := eval_set.condition) == CLEAN or condition.is_split or condition.is_test_set:
            images, names = eval_set.load(), {}
            if isinstance(source := images.source, FileSource):
                found = filter(None, (records.find(each, condition) for each in records.predictors()))
                wrong = {row for each in found for row in each.ids[~each.correct].tolist() if row < len(source.files)}
                names = {row: printable(source.files[row]) for row in sorted(wrong)}
            records.keep_mistaken(condition, names, thumbnails(images, pictured.get(condition, [])))


def thumbnails(images: Images, ids: list[int]) -> dict[int, bytes]:
    """Of what the model saw. A small image is enlarged by a whole factor, so that its pixels stay sharp."""
    found = {}
    for row, pixels in zip(ids, replace(images, rows=np.array(ids, int), workers=0).batches(1), strict=True):
        image = Image.fromarray(to_bytes(pixels[0]).expand(3, -1, -1).permute(1, 2, 0).cpu().numpy())
        factor = max(1, _SIDE // max(image.size))
        image = image.resize((factor * image.width, factor * image.height), Image.Resampling.NEAREST)
        image.thumbnail((_SIDE, _SIDE))
        image.save(file := io.BytesIO(), "JPEG", quality=_QUALITY)
        found[row] = file.getvalue()
    return found
