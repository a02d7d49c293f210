"""Keeping the paths and thumbnails of mistakes and copies with the records, since a report has no images to read."""

import base64
import io
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np
import pandas as pd
from PIL import Image

from calib_lightning.data import FileSource, Images, Source, Splits, printable, to_bytes
from calib_lightning.evaluation.conditions import EvaluationSet
from calib_lightning.runs import CLEAN, Condition, Records

_SIDE, _QUALITY = 160, 90

_PAIRS = 6  # Of each kind: with one label, and with two.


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


def keep_duplicates(records: Records, splits: Splits, with_images: bool) -> None:
    """Writes each image that has a twin, with its cluster, split and label, and some pairs for the page to show."""
    if splits.duplicates is None:
        return
    sources = [*{id(each): each for each, _ in (*splits.fitted_on, (splits.test.source, None))}.values()]
    clusters = splits.duplicates.clusters(sources)
    every = pd.concat(
        [
            pd.DataFrame({"cluster": found, "split": splits.split_names(source)}).assign(
                label=np.array(source.classes, object)[source.labels], source=place, row=range(len(found))
            )
            for place, (source, found) in enumerate(zip(sources, clusters, strict=True))
        ],
        ignore_index=True,
    )
    twins = every[every.duplicated("cluster", keep=False)].sort_values("cluster", kind="stable", ignore_index=True)
    places = list(zip(twins["source"].tolist(), twins["row"].tolist(), strict=True))
    twins = twins.assign(path=_names(sources, places))
    twins["cluster"] = pd.factorize(twins["cluster"])[0]

    pairs, pictures = _pairs(twins), {}
    for place in (each for pair in pairs for each in pair) if with_images else ():
        source, row = places[place]
        jpeg = thumbnails(replace(splits.test, source=sources[source]), [row])[row]
        pictures[str(place)] = base64.b64encode(jpeg).decode()
    table = twins[["path", "cluster", "split", "label"]].to_dict("list")
    records.write("duplicates", {"table": table, "pairs": pairs, "thumbnails": pictures})


def _names(sources: list[Source], places: list[tuple[int, int]]) -> list[str]:
    """Returns those of the images, each given by its source and row. Paths start from the sources' common folder."""
    roots = [each.root for each in sources if isinstance(each, FileSource)]
    start = f"{os.path.commonpath(roots)}{os.sep}" if roots else ""
    return [sources[source].name(row).removeprefix(start) for source, row in places]


def _pairs(twins: pd.DataFrame) -> list[list[int]]:
    """Returns places in the table: first of twins whose labels conflict, then of others."""
    labelled = twins.drop_duplicates(["cluster", "label"])
    is_conflict = labelled.duplicated("cluster", keep=False)
    agreeing = twins[~twins["cluster"].isin(labelled.loc[is_conflict, "cluster"])]
    return [
        rows.index[rows["cluster"] == cluster][[0, -1]].tolist()
        for rows in (labelled[is_conflict], agreeing)
        for cluster in rows["cluster"].unique()[:_PAIRS]
    ]
