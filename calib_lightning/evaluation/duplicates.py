"""Keeping a run's copies and near copies with its records, since a report has no images to read."""

import base64
import os
from dataclasses import replace

import numpy as np
import pandas as pd

from calib_lightning.data.sources import FileSource, Source
from calib_lightning.data.splits import Splits
from calib_lightning.evaluation.mistaken import thumbnails
from calib_lightning.store.records import Records

_PAIRS = 6  # Of each kind: with one label, and with two.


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
