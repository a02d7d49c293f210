"""`data=csv`: reading it, and dividing it without dividing a group."""

import logging
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import CLASSES, TINY, random_images, request, write_parquet, write_table
from scipy.stats import binom

from calib_lightning.base import UserError, log
from calib_lightning.data import ArraySource, DataSettings, make_splits
from calib_lightning.data.splits import divide_rows
from calib_lightning.metrics import best_risk, holdout_sizes

CSV = ["data=csv", "data.root=labels.csv"]
NAMES = ("train", "validation", "holdout", "test")


@pytest.fixture
def rows():
    return write_table(Path(), 90)


@pytest.fixture
def said(monkeypatch):
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    monkeypatch.setattr(log, "handlers", [handler])
    return lines


def splits_of(rows, *overrides):
    if rows is not None:
        rows.to_csv("labels.csv", index=False)
    return make_splits(request(*CSV, *overrides).data, torch.device("cpu"))


def division(splits):
    return splits.table().sort_values("path").reset_index(drop=True)


def test_the_same_table_however_it_is_saved(rows):
    clean = division(splits_of(rows, "data.group_column=patient"))
    assert clean.label.tolist() == rows.label.tolist() and set(clean.split) == set(NAMES)
    odd = rows.sample(frac=1, random_state=0).rename(
        columns={"path": "File Name", "label": "Class", "patient": "PATIENT"}
    )
    odd["File Name"] = odd["File Name"].str.replace("images/", ".\\IMAGES\\").str.removesuffix(".png")
    odd["Class"] = odd["Class"].str.replace(" ", "\u00a0") + " "
    Path("labels.csv").write_text("Photographs\n\n" + odd.to_csv(sep=";", lineterminator="\r\n"), "utf-16")
    rows.to_excel("a.xlsx", index=False)
    rows.assign(path=rows.path.map(lambda path: str(Path(path).absolute()))).to_parquet("a.parquet")
    rows.assign(path=rows.path.str[7:11]).to_csv("ids.csv", index=False)  # Such as 0007.
    for own in [], ["data.root=a.xlsx"], ["data.root=a.parquet"], ["data.root=ids.csv", "data.image_folder=images"]:
        assert division(splits_of(None, "data.group_column=patient", *own)).equals(clean)


def test_every_fault_is_listed_before_any_work(rows, said):
    rows["split"] = np.where(rows.index < 61, "train", "test")
    faulty = pd.concat([rows, rows[:1], rows[4:5].assign(label="cat")], ignore_index=True)
    faulty.loc[[7, 8], "path"] = "images/gone.png", "lost.png"
    with pytest.raises(UserError, match=r"missing files \(2\).*conflicting rows \(1\).*several splits \(1\)"):
        splits_of(faulty)
    for expected in (
        "row 9: ",
        "lost.png does not exist",
        "rows 6, 93 give images/0004.png the labels 'dog', 'cat'",
        "rows 62, 63 put the group 'p0-20' into train and test",
        "rows 2, 92 repeat images/0000.png",
    ):
        assert any(expected in line for line in said), expected
    found = splits_of(faulty[:-1], "data.skip_damaged=true", "data.group_column=false")
    assert sum(len(getattr(found, name)) for name in NAMES) == 88


@pytest.mark.parametrize(
    ("change", "overrides", "message"),
    [
        (lambda t: t.rename(columns={"label": "finding"}), [], "set data.label_column"),
        (lambda t: t.rename(columns={"path": "left"}).assign(right=t.path), [], "set data.image_column"),
        (lambda t: t.assign(label=t.label.mask(t.index == 3)), [], "row 5 of .* no value"),
        (lambda t: t.assign(label=t.label.mask(t.index == 3, "Dog")), [], "'Dog' and 'dog', as in rows 5 and 6"),
        (lambda t: t.assign(patient=t.patient.mask(t.index == 3)), ["data.group_column=patient"], "row 5 .* no group"),
        (lambda t: t.assign(split=t.index % 5), [], "data.split_column=false"),
        (lambda t: t.assign(split=["train", "holdout"] * 45), [], "no test rows"),
        (lambda t: t.assign(path="x/" + t.path), [], "data.image_folder="),
        (lambda t: t[1:].set_axis(t.iloc[0], axis=1), [], r"set data.label_column .* 'column_1 \(cat\)'"),
        (lambda t: t, ["data.group_column=ward"], "no one column 'ward'"),
        (lambda t: t, ["data.group_column=label"], "There are 3 groups"),
    ],
)
def test_what_is_in_doubt_is_asked(rows, change, overrides, message):
    with pytest.raises(UserError, match=message):
        splits_of(change(rows), *overrides)


def test_a_split_column_is_followed_and_our_own_table_can_be_read_back(rows):
    rows["part"] = ["Train"] * 54 + ["val"] * 12 + ["TEST "] * 21 + ["unused"] * 3
    found = splits_of(rows, "data.split_column=part", "data.holdout=0.2", "data.group_column=patient")
    assert [len(getattr(found, name)) for name in NAMES] == [42, 12, 12, 21]
    assert division(found).split[54:].tolist() == ["validation"] * 12 + ["test"] * 21
    assert division(splits_of(found.table(), "data.group_column=group")).equals(division(found))


def test_a_class_that_a_split_lacks_is_named(rows):
    rows.loc[0, "label"] = "yak"
    warnings = splits_of(rows).warnings
    assert "the test split has no image of 1 of the 4 classes: 'yak'" in warnings
    assert not any("training split" in each for each in warnings)


def test_numbers_are_classes_in_their_own_order(rows):
    assert splits_of(rows.assign(label=rows.label.map(dict(zip(CLASSES, [10.0, 9.0, 2.0], strict=True))))).classes == [
        "2",
        "9",
        "10",
    ]


def test_parquet_has_groups_too_and_folders_have_none(rows):
    write_parquet(Path("a.parquet"), *random_images(60, 2), ward=[row // 4 for row in range(60)])
    table = splits_of(None, "data=parquet", "data.root=a.parquet", "data.group_column=ward").table()
    assert table.groupby("group").split.nunique().tolist() == [1] * 15
    with pytest.raises(UserError, match="is for data=csv"):
        make_splits(request("data.group_column=ward").data, torch.device("cpu"))


@pytest.mark.parametrize("own", [{}, {"limit_train": 150}, {"calibration": 0.4}])
def test_no_group_is_ever_divided(own):
    for seed in range(40):
        generator = np.random.default_rng(seed)
        groups = np.repeat(np.arange(80), generator.integers(1, 9, 80)).astype(str)
        labels = generator.choice(4, len(groups), p=[0.6, 0.25, 0.1, 0.05])
        settings = DataSettings(**request().data.model_dump() | {"split_seed": seed} | own)
        parts = [
            rows for _, rows in divide_rows({"train": ArraySource(labels, [*"abcd"], labels, groups=groups)}, settings)
        ]
        assert sum(len(set(groups[rows])) for rows in parts) == len(set(groups[np.concatenate(parts)]))
        assert all(map(len, parts[1:])) and len(set(np.concatenate(parts))) == sum(map(len, parts))
        assert "limit_train" in own or sum(map(len, parts)) == len(labels)


@pytest.mark.parametrize(("risk", "confidence"), [(0.05, 0.95), (0.01, 0.9), (0.2, 0.99)])
def test_the_sizes_of_a_holdout_are_the_least_that_pass(risk, confidence):
    for errors, size in zip((0, 3), holdout_sizes(risk, confidence), strict=True):
        assert binom.cdf(errors, size, risk) <= 1 - confidence < binom.cdf(errors, size - 1, risk)
    assert binom.cdf(0, 21, best_risk(21, confidence)) == pytest.approx(1 - confidence)


@pytest.mark.slow
@pytest.mark.parametrize("out", [["out=outputs/run"], []], ids=["named", "default"])
def test_a_holdout_is_sized_once(calib, capsys, out):
    command = [*TINY, "method=sgd", "trainer.max_epochs=1", "data.holdout=auto", *out]
    calib(*command, "abstention.risk=0.15")
    printed = capsys.readouterr().err
    assert printed.index("holdout of 50 images can guarantee a risk of 0.0582 at best") < printed.index("Run folder")
    (run,) = Path("outputs").iterdir()
    before = (run / "checkpoints/baseline.ckpt").stat().st_mtime_ns
    calib(*command, "abstention.risk=0.01")
    assert "A risk of 0.01 needs 299 or more" in capsys.readouterr().err
    calib("task=evaluate", f"run={run}", "abstention.risk=0.3")
    assert [*Path("outputs").iterdir()] == [run] and (run / "checkpoints/baseline.ckpt").stat().st_mtime_ns == before
    assert (pd.read_csv(run / "splits.csv").split == "holdout").sum() == 50


@pytest.mark.parametrize(("images", "holdout"), [(100, 5), (300, 100), (1000, 153)])
def test_a_holdout_takes_no_more_than_is_of_use(images, holdout):
    settings = request("data.holdout=auto", f"data.limit_train={images}").data
    assert len(make_splits(settings, torch.device("cpu")).holdout) == holdout
