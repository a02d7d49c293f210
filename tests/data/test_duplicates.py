"""Copies, near copies and evident groups never cross splits, wherever images or rows are divided."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import TINY, random_images, request, results, write_parquet, write_table
from PIL import Image
from scipy.ndimage import gaussian_filter
from scipy.spatial.distance import cdist
from torch.utils.data import DataLoader, TensorDataset

from calib_lightning import evaluate
from calib_lightning.base import UserError
from calib_lightning.data import make_splits, twins

QUICK = [*TINY, "method=sgd", "data.limit_test=null", "data.workers=0", "trainer.max_epochs=1"]


def scenes(count, seed=0, side=32):
    smooth = gaussian_filter(
        np.random.default_rng(seed).standard_normal((count, side, side)), (0, side / 16, side / 16)
    )
    return (128 + 40 * smooth / smooth.std()).clip(0, 255).astype(np.uint8)


def resaved(pixels):
    """As a JPEG of another size."""
    Image.fromarray(pixels).resize((40, 40)).save(file := io.BytesIO(), "JPEG", quality=85)
    return Image.open(file)


def write(folder, images, first=0):
    for number, image in enumerate(images, first):
        (path := Path(folder, "ab"[number % 2], f"{number}.png")).parent.mkdir(parents=True, exist_ok=True)
        (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path)


def splits_of(*overrides):
    return make_splits(request("data.workers=0", *overrides).data, torch.device("cpu"))


def test_the_search_agrees_with_the_rule_on_all_distances():
    images = scenes(150)
    noise = np.random.default_rng(1).normal(0, np.linspace(1, 14, 40)[:, None, None], (40, 32, 32))
    images = np.concatenate([images, (images[:40] + noise).clip(0, 255).astype(np.uint8)])
    apart = np.sqrt(2 * cdist(*[images.reshape(len(images), -1)] * 2, "correlation").clip(0))
    reach = 0.15 * np.sort(apart)[:, 20]
    expected, clusters = apart < np.minimum.outer(reach, reach), twins.twin_clusters(images)
    assert 10 < (expected.sum() - len(images)) / 2 < 35  # The rule's edge lies among the planted ones.
    assert ((clusters[:, None] == clusters) == expected).all()


def test_trees_find_planted_copies_and_nothing_else(monkeypatch):
    monkeypatch.setattr(twins, "_LEAF", 128)
    images = scenes(1500)
    clusters = twins.twin_clusters(
        np.concatenate([images, [np.asarray(resaved(each).resize((32, 32))) for each in images[:100]]])
    )
    assert (clusters[:100] == clusters[1500:]).mean() >= 0.98 and len(set(clusters[:1500])) == 1500


def test_any_number_of_exact_copies_is_one_cluster_and_blank_images_are_none():
    clusters = twins.twin_clusters(
        np.concatenate([scenes(1).repeat(50, 0), scenes(30, 1), np.zeros((3, 32, 32), np.uint8)])
    )
    assert len(set(clusters[:50])) == 1 and len(set(clusters)) == 34
    assert len(set(twins.twin_clusters(np.zeros((2, 32, 32), np.uint8)))) == 2


def test_copies_stay_in_one_split_unless_they_are_to_be_kept():
    images = scenes(60, side=64)
    write("data", [*images, *images, *map(resaved, images)])
    for setting, most in (("group", 1), ("keep", 3)):
        table = splits_of("data=folder", "data.root=data", f"data.duplicates={setting}").table()
        origin = table["path"].map(lambda path: int(Path(path).stem) % 60)
        assert table.groupby(origin)["split"].nunique().max() == most


@pytest.fixture
def leaky(calib):
    """A run in whose test folder the first 10 images are near copies of training images, one with another label."""
    images = scenes(160, side=64)
    write("data/train", images[:120])
    write("data/test", [*map(resaved, [*images[:9], images[10]]), *images[120:]])
    calib(*QUICK, "data=folder", "data.root=data", "out=run")
    return images


def test_a_given_test_set_stays_whole_and_its_twins_are_left_out_and_shown(leaky):
    splits, twins_ = pd.read_csv("run/splits.csv"), pd.read_csv("run/duplicates.csv")
    unused = splits.loc[splits["split"] == "unused", "path"].map(lambda path: int(Path(path).stem))
    assert sorted(unused) == [*range(9), 10] and set(results(Path("run"))["n"]) == {50}
    assert twins_.groupby("cluster")["split"].agg(sorted).tolist() == [["test", "unused"]] * 10
    page = Path("run/report.html").read_text()
    assert "Pairs whose labels conflict, from 1 clusters" in page and "20 images are copies" in page


def test_sets_that_are_added_later_lose_their_twins_of_training_images(calib, leaky):
    before = pd.read_csv("run/splits.csv").query("path.str.contains('/train/')")
    write("data/other", [*map(resaved, leaky[20:26]), *scenes(30, 5, 64)])
    calib("task=evaluate", "run=run", "+test_sets.site=data/other")
    assert set(results(Path("run")).query("shift == 'site'")["n"]) == {30}
    calib("task=evaluate", "run=run", "data.test_folder=other", "data.train_folder=train", "+test_sets.site=null")
    assert set(results(Path("run")).query("shift == 'clean'")["n"]) == {30}
    assert (
        pd.read_csv("run/splits.csv").query("path.str.contains('/train/')")["split"].tolist()
        == before["split"].tolist()
    )


def test_a_run_keeps_its_splits_where_the_search_would_now_decide_otherwise(calib, leaky, monkeypatch):
    before = pd.read_csv("run/splits.csv")
    monkeypatch.setattr(twins, "_CLOSENESS", 0)
    shutil.rmtree("cache", ignore_errors=True)
    calib("task=evaluate", "run=run")
    pd.testing.assert_frame_equal(pd.read_csv("run/splits.csv"), before)


def test_calibrating_never_uses_training_images_even_from_an_exported_bundle(calib, refusal, capsys, leaky):
    calib("task=export", "bundle=run/bundles/sgd", "out=alone")
    trained = pd.read_csv("run/splits.csv").query("split == 'train'")
    trained[["path", "label"]].to_csv("seen.csv", index=False)
    assert "never seen" in refusal("task=calibrate", "bundle=alone", "input=seen.csv", "out=again")
    write("new", [*scenes(40, 7, 64)])
    for number, path in enumerate(trained["path"][:8]):
        shutil.copy(path, f"new/a/copy{number}.png")
    calib("task=calibrate", "bundle=alone", "input=new", "out=again", "data.workers=0")
    assert "8 of the 48 labelled images" in capsys.readouterr().err


def test_a_test_set_of_nothing_but_copies_is_refused():
    write("data/train", scenes(40))
    write("data/test", scenes(40))
    with pytest.raises(UserError, match="every training image has a copy"):
        splits_of("data=folder", "data.root=data")


def groups_of(**columns):
    rows = pd.read_csv("labels.csv")[["path", "label"]].assign(**columns)
    rows.to_csv("other.csv", index=False)
    return splits_of("data=csv", "data.root=other.csv").train.groups


def test_a_column_that_evidently_holds_groups_is_used_and_two_are_a_question():
    patients = write_table(Path(), 60)["patient"]
    for header in ("patient", "PatientID", "lesion_id", "Case ID"):
        assert groups_of(**{header: patients}) is not None
    assert groups_of(patient=range(60)) is None and groups_of(group=["control", "treated"] * 30) is None
    assert splits_of("data=csv", "data.root=labels.csv", "data.group_column=false").train.groups is None
    with pytest.raises(UserError, match=r"data\.group_column=patient"):
        groups_of(patient=patients, lesion_id=patients)


def test_a_patient_in_both_parts_of_parquet_files_is_only_tested_on():
    write_parquet(Path("data/train.parquet"), *random_images(60, 2), patient=[f"p{row // 2}" for row in range(60)])
    write_parquet(Path("data/test.parquet"), *random_images(10, 2, seed=1), patient=[f"p{row}" for row in range(10)])
    splits = splits_of("data=parquet", "data.root=data")
    assert len(splits.test) == 10 and sum(len(rows) for _, rows in splits.fitted_on) == 40


@pytest.mark.parametrize("is_apart", [False, True])
def test_scoring_counts_patients_and_divides_none(calib, is_apart):
    patients = np.random.default_rng(0).permutation(np.repeat(np.arange(30), 40))
    labels, files = patients % 2, ["file=predictions.csv"]
    table = pd.DataFrame(np.eye(2)[np.where(patients < 3, 1 - labels, labels)] * 2.2).add_prefix("logit_")
    truth = pd.DataFrame({"id": range(1200), "label": labels, "patient": patients})
    if is_apart:
        truth[::-1].to_csv("truth.csv", index=False)
        files.append("labels=truth.csv")
    table.join(truth[["id"]] if is_apart else truth).to_csv("predictions.csv", index=False)
    calib("task=score", *files, "out=run", "report.resamples=20")
    clean = json.loads(Path("run/summary.json").read_text())["clean"]
    assert (clean["accuracy_low"], clean["accuracy_high"]) == pytest.approx((0.73, 0.98), abs=0.02)  # 27 of 30.
    calib("task=score", *files, "out=run", "report.resamples=0", "score.calibration=0.4")
    parts = json.loads(Path("run/records/attributes.json").read_text())["attributes"].values()
    assert sorted(len(set(patients[each["ids"]])) for each in parts) == [6, 6, 18]


def test_a_slice_that_gives_the_label_away_is_named():
    rows = write_table(Path(), 90)
    rows.assign(site=rows["label"].map({"cat": "north", "dog": "south"}).fillna("east")).to_csv(
        "labels.csv", index=False
    )
    warnings = splits_of("data=csv", "data.root=labels.csv", "data.slice_columns=[site,camera]").warnings
    assert [each.split()[2] for each in warnings if "alone gives" in each] == ["'site'"]


def test_own_images_keep_their_whole_frame_and_are_not_mirrored_unless_a_model_is_tested_as_it_is():
    own, audited = request("data=folder").data, request("data=folder", "data.calibration=0").data
    assert (own.flip, own.resize, audited.resize) == (False, "squash", "crop")
    for name in ("cifar10", "cifar100", "mnist", "fashion_mnist", "digits", "imagenet"):
        named = request(f"data={name}").data
        assert (named.duplicates, named.group_column, named.resize) == ("keep", False, "crop")
        assert named.flip == (name not in ("mnist", "digits"))


@pytest.mark.parametrize("limit", [None, 400])
def test_evaluate_counts_groups(limit):
    patients = np.repeat(np.arange(30), 20)  # The model is wrong throughout on the first three.
    labels, model = torch.from_numpy(patients % 2), torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(4, 2))
    model[1].load_state_dict({"weight": torch.tensor([[-1.0] * 4, [1.0] * 4]), "bias": torch.tensor([2.0, -2.0])})
    shown = torch.where(torch.from_numpy(patients < 3), 1 - labels, labels).float()
    data = TensorDataset(shown.view(-1, 1, 1, 1).expand(-1, 1, 2, 2), labels)
    row = evaluate(model, data, groups=patients, limit=limit, resamples=20).table.iloc[0]
    assert (row.accuracy_low, row.accuracy_high) == pytest.approx((0.73, 0.98), abs=0.04)  # 27 of 30.
    with pytest.raises(UserError, match="one name for each of the 600"):
        evaluate(model, data, groups=patients[1:])
    with pytest.raises(UserError, match="keeps its order"):
        evaluate(model, DataLoader(data, 50, shuffle=True), groups=patients)


def test_the_scores_of_a_class_called_case_are_no_groups(calib):
    case = np.random.default_rng(0).uniform(0.05, 0.95, 200).round(1).clip(0.1, 0.9)
    pd.DataFrame({"control": 1 - case, "case": case, "label": (case > 0.5).astype(int)}).to_csv("p.csv", index=False)
    calib("task=score", "file=p.csv", "out=run", "report.resamples=0", "score.classes=[control,case]")
    assert results(Path("run"))["accuracy"][0] > 0.85 and not Path("run/records/attributes.json").exists()
