"""Monitoring, adaptation and unknown classes, for `+experiment=probe` on PACS (Li et al. 2017).

    python experiments/shift/pacs.py PACS OUT

PACS has the layout <domain>/<class>/. Each domain is held out in turn, and then three pairs of classes. It goes on from
where it was stopped, and writes results/shift_pacs.csv, unknown_pacs.csv and class_sets_pacs.csv.
"""

import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from common import INFERENCE, SEEDS, Row, detected, judged, publish, resumed, study, summary

from calib_lightning import load
from calib_lightning.data import FileSource, Images
from calib_lightning.monitoring import Sample, assess_shift

UNKNOWN = (("dog", "elephant"), ("giraffe", "horse"), ("house", "person"))  # One pair for each seed.


def probe(images: pd.DataFrame, run: Path, seed: int, *settings: str) -> Images:
    """Trains on a table of images, and returns its test images."""
    images.to_csv(table := run.with_suffix(".table.csv"), index=False)
    data = ["data=csv", f"data.root={table}", f"data.split_seed={seed}"]
    data += ["data.flip=true", "data.resize=crop", "data.duplicates=keep"]
    return study(run, "+experiment=probe", *data, f"seed={seed}", *settings).test


def like(test: Images, images: pd.DataFrame) -> Images:
    labels = pd.Index(test.source.classes).get_indexer(images["label"])
    source = FileSource(labels, test.source.classes, Path(), [*map(str, images["path"])])
    return replace(test, source=source, rows=np.arange(len(images)))


def held_out(images: pd.DataFrame, domain: str, out: Path, seed: int) -> Iterator[Row]:
    """A random 1,000 images of the domain, and batches of two or three classes from it and from the other domains."""
    run, generator = out / f"{domain}_{seed}", np.random.default_rng(seed)
    test = probe(images[images["domain"] != domain], run, seed, "data.test=0.2")
    bundle = load(run / "bundles/sgd+temperature")
    assert bundle.reference is not None
    for kind, own in {"source": test, "held out": like(test, images[images["domain"] == domain])}.items():
        whole = Sample.read(bundle, own, INFERENCE)
        plans = [(7, 1000, 1), (7, 200, 20), (2, 200, 10), (3, 200, 10)]
        for classes, size in ((classes, size) for classes, size, count in plans for _ in range(count)):
            rows = generator.permutation(np.flatnonzero(np.isin(own.labels, generator.permutation(7)[:classes])))[:size]
            sample = Sample(whole.appearance[rows], whole.thumbnails[rows], whole.inputs[rows])
            found = judged(assess_shift(bundle, bundle.reference, sample, INFERENCE), sample, own.labels[rows])
            yield {"kind": kind, "domain": domain, "seed": seed, "classes": classes, "size": size} | found


def unknown(images: pd.DataFrame, out: Path, seed: int) -> Iterator[Row]:
    run, is_unknown = out / f"unknown_{seed}", images["label"].isin(UNKNOWN[seed])
    test = probe(images[~is_unknown], run, seed)
    for row in detected(load(run / "bundles/sgd+temperature"), test, like(test, images[is_unknown])):
        yield {"unknown": " and ".join(UNKNOWN[seed]), "seed": seed} | row


def class_sets(images: pd.DataFrame, out: Path, seed: int) -> Iterator[Row]:
    """With six in seven images of dogs left out, so that they are rare."""
    dogs = images[images["label"] == "dog"]
    for per_class in (False, True):
        settings = ["data.holdout=0.3", "data.test=0.3", f"abstention.per_class={per_class}", "bundles=false"]
        probe(
            images.drop(dogs.sample(frac=6 / 7, random_state=seed).index), run := out / f"rare_{seed}", seed, *settings
        )
        row = pd.read_csv(run / "abstention.csv").set_index("predictor").loc["sgd+temperature"]
        yield {"per_class": per_class, "seed": seed} | row[
            ["set_coverage", "lowest_class_coverage", "set_size"]
        ].to_dict()


def main(root: Path, out: Path) -> None:
    files = sorted(root.absolute().glob("*/*/*.*"))
    images = pd.DataFrame([(path, *path.parts[-3:-1]) for path in files], columns=["path", "domain", "label"])
    out.mkdir(parents=True, exist_ok=True)
    shifts = [
        resumed(out / f"{domain}_{seed}.csv", partial(held_out, images, domain, out, seed))
        for domain in images["domain"].unique()
        for seed in SEEDS
    ]
    publish("shift_pacs", means := summary(pd.concat(shifts), ["kind", "classes", "size", "domain", "seed"]))
    print(means.groupby(["kind", "classes", "size"]).mean(numeric_only=True).round(3).to_string())
    for rows, by in ((unknown, "score"), (class_sets, "per_class")):
        table = pd.concat(
            resumed(out / f"{rows.__name__}_{seed}.csv", partial(rows, images, out, seed)) for seed in SEEDS
        )
        publish(f"{rows.__name__}_pacs", table)
        print(table.groupby(by).mean(numeric_only=True).round(3))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
