"""Keeping the paths and thumbnails of mistakes and copies with the records, since a report has no images to read."""

import base64
import io
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import chain

import numpy as np
import pandas as pd
from PIL import Image

from calib_lightning.data import FileSource, Images, Source, Splits, printable_file_name, to_bytes
from calib_lightning.evaluation.conditions import EvaluationSet
from calib_lightning.runs import CLEAN, Condition, Records

_THUMBNAIL_SIDE = 160  # The most pixels along a thumbnail's side.
_JPEG_QUALITY = 90
_MOST_PAIRS = 6  # The most pairs of copies that are shown of each kind: with one label, and with two.


def store_mistaken_images(
    records: Records, eval_sets: Iterable[EvaluationSet], pictured: Mapping[Condition, list[int]]
) -> None:
    """Store the paths of the unshifted images that any predictor gets wrong, and thumbnails of the `pictured` ids."""
    for eval_set in eval_sets:
        condition = eval_set.condition
        if condition == CLEAN or condition.is_split or condition.is_test_set:
            images = eval_set.load()
            paths = _mistaken_paths(records, condition, images.source)
            records.keep_mistaken(condition, paths, encode_thumbnails(images, pictured.get(condition, [])))


def store_duplicates(records: Records, splits: Splits, with_images: bool) -> None:
    """Store each image that has a copy, with its cluster, split and label, and some pairs for the page to show."""
    if splits.duplicates is None:
        return
    with_repeats = [*(source for source, _ in splits.fitted_on), splits.test.source]
    sources = list({id(source): source for source in with_repeats}.values())
    tables = []
    for index, (source, clusters) in enumerate(zip(sources, splits.duplicates.clusters(sources), strict=True)):
        table = pd.DataFrame({"cluster": clusters, "split": splits.split_names(source)})
        labels = np.array(source.classes, object)[source.labels]
        tables.append(table.assign(label=labels, source=index, row=range(len(clusters))))
    all_images = pd.concat(tables, ignore_index=True)
    twins = all_images[all_images.duplicated("cluster", keep=False)]
    twins = twins.sort_values("cluster", kind="stable", ignore_index=True)
    locations = list(zip(twins["source"].tolist(), twins["row"].tolist(), strict=True))
    twins = twins.assign(path=_image_names(sources, locations))
    twins["cluster"] = pd.factorize(twins["cluster"])[0]

    pairs = _choose_pairs(twins)
    encoded_jpegs = {}
    if with_images:
        for place in chain.from_iterable(pairs):
            index, row = locations[place]
            jpeg = encode_thumbnails(replace(splits.test, source=sources[index]), [row])[row]
            encoded_jpegs[str(place)] = base64.b64encode(jpeg).decode()
    columns = twins[["path", "cluster", "split", "label"]].to_dict("list")
    records.write("duplicates", {"table": columns, "pairs": pairs, "thumbnails": encoded_jpegs})


def encode_thumbnails(images: Images, ids: list[int]) -> dict[int, bytes]:
    """Return JPEG files, by id, of the images as the model saw them.

    A small image is enlarged by a whole factor, so that its pixels stay sharp.
    """
    jpegs = {}
    for row, pixels in zip(ids, replace(images, rows=np.array(ids, int), workers=0).batches(1), strict=True):
        image = Image.fromarray(to_bytes(pixels[0]).expand(3, -1, -1).permute(1, 2, 0).cpu().numpy())
        factor = max(1, _THUMBNAIL_SIDE // max(image.size))
        image = image.resize((factor * image.width, factor * image.height), Image.Resampling.NEAREST)
        image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
        file = io.BytesIO()
        image.save(file, "JPEG", quality=_JPEG_QUALITY)
        jpegs[row] = file.getvalue()
    return jpegs


def _mistaken_paths(records: Records, condition: Condition, source: Source) -> dict[int, str]:
    """Return the paths, by id, of the images that any predictor gets wrong. A source with no files has none."""
    if not isinstance(source, FileSource):
        return {}
    wrong_ids = set()
    for predictor in records.predictors():
        if record := records.find(predictor, condition):
            wrong_ids.update(record.ids[~record.correct].tolist())
    return {row: printable_file_name(source.files[row]) for row in sorted(wrong_ids) if row < len(source.files)}


def _image_names(sources: list[Source], locations: list[tuple[int, int]]) -> list[str]:
    """Return the names of images, each given by its source's index and its row. Paths start from a common folder."""
    roots = [source.root for source in sources if isinstance(source, FileSource)]
    common_folder = f"{os.path.commonpath(roots)}{os.sep}" if roots else ""
    return [sources[index].name(row).removeprefix(common_folder) for index, row in locations]


def _choose_pairs(twins: pd.DataFrame) -> list[list[int]]:
    """Return pairs of rows of `twins` to show, one for a cluster: first those whose labels conflict, then others."""
    labelled = twins.drop_duplicates(["cluster", "label"])
    is_conflict = labelled.duplicated("cluster", keep=False)
    agreeing = twins[~twins["cluster"].isin(labelled.loc[is_conflict, "cluster"])]
    return [
        rows.index[rows["cluster"] == cluster][[0, -1]].tolist()
        for rows in (labelled[is_conflict], agreeing)
        for cluster in rows["cluster"].unique()[:_MOST_PAIRS]
    ]
