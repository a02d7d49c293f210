"""`test_sets`, the tables by class and slice, class weights, and `task=calibrate`."""

import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import CLASSES, TINY, random_images, results, stored, write_folders, write_parquet, write_table
from scipy.optimize import minimize_scalar
from sklearn.metrics import confusion_matrix, precision_score, recall_score

from calib_lightning import load
from calib_lightning.metrics import ece, nll
from calib_lightning.runs import CLEAN, Condition
from calib_lightning.tracking.series import summary_metrics
from calib_lightning.training.losses import class_weighted_loss

STUDY = [*TINY, "method=sgd", "data=csv", "data.limit_train=null", "data.limit_test=null", "data.holdout=0.4"]
STUDY += ["data.group_column=patient", "data.slice_columns=[camera]", "abstention.risk=0.3", "data.shift=0"]
SITE = Condition("site2", source="test_set")


@pytest.fixture(scope="module")
def home(tmp_path_factory, calib):
    folder = tmp_path_factory.mktemp("sites")
    write_table(folder / "one", 450, noise=75)
    write_table(folder / "two", 240, seed=1, classes=["Cat", "sea_lion", "DOG", "yak"])  # Two are swapped.
    given = f"data.root={folder}/one/labels.csv", f"+test_sets.site2={folder}/two/labels.csv", "attack=fgsm"
    calib(*STUDY, *given, "attack.budgets=0.01", "attack.limit=auto", f"out={folder}/run", figures="built")
    return folder


@pytest.fixture
def run(home):
    return Path(shutil.copytree(home / "run", "run"))


def answers(run, rows, root):
    """The saved predictor's probabilities for these rows of a table, and their labels."""
    predictor = load(run / "bundles/sgd")
    labels = rows.label.str.lower().str.replace("_", " ").map([*CLASSES, "yak"].index).to_numpy()
    return predictor(predictor.read(*(root / path for path in rows.path))).exp().numpy(), labels


def test_classes_are_matched_by_name_and_every_table_agrees_with_the_bundle(home, run):
    rows = pd.read_csv(home / "two/labels.csv")
    probs, labels = answers(run, rows, home / "two")
    right, own = probs.argmax(1) == labels, "predictor == 'sgd' and shift == 'site2'"
    (row,) = results(run).query(own).itertuples()
    # The yaks are a fourth class, which the model gives no probability.
    probs = np.pad(probs, [(0, 0), (0, 1)])
    brier = np.square(probs - np.eye(4)[labels]).sum(1).mean()
    assert (row.n, row.accuracy, row.brier) == pytest.approx((240, right.mean(), brier), abs=1e-4) and np.isnan(row.nll)
    accepted = 1 - probs.max(1).astype(float) <= load(run / "bundles/sgd").abstention.threshold
    (promised,) = pd.read_csv(run / "abstention.csv").query(own).itertuples()
    assert promised.risk == pytest.approx(1 - right[accepted].mean(), abs=0.01) and promised.set_coverage <= 0.75

    per_class, slices, cells = (
        pd.read_csv(run / f"{name}.csv").query(own) for name in ("per_class", "slices", "confusion")
    )
    known = {"labels": range(3), "average": None}
    unknown, per_class = per_class.iloc[0], per_class.iloc[1:]
    assert (unknown["class"], unknown.n, unknown.accuracy) == ("(unknown to the model)", 60, 0)
    assert per_class["class"].tolist() == CLASSES and per_class.n.tolist() == [60] * 3
    assert per_class.accuracy.tolist() == pytest.approx(recall_score(labels, probs.argmax(1), **known))
    assert per_class.precision.tolist() == pytest.approx(precision_score(labels, probs.argmax(1), **known))
    assert (per_class.accuracy_low < per_class.accuracy_high).all()
    for each in slices.itertuples():
        chosen = (rows.camera == each.value).to_numpy()
        assert (each.column, each.n, each.ece) == (
            "camera",
            chosen.sum(),
            pytest.approx(ece(probs[chosen], labels[chosen]), abs=1e-4),
        )
    counts = cells.pivot(index="class", columns="predicted", values="n").fillna(0).loc[[*CLASSES, unknown["class"]]]
    assert len(slices) == 2 and (counts.to_numpy() == confusion_matrix(labels, probs.argmax(1))[:, :3]).all()
    assert summary_metrics(results(run))["test_sets/site2/accuracy/sgd"] == row.accuracy


def test_the_report_says_what_goes_wrong_there(run):
    page, promised = (run / "report.html").read_text(), pd.read_csv(run / "abstention.csv").set_index("shift")
    assert "site2: the model has no class &#39;yak&#39;, so 60 of the 240 images count as errors" in page
    assert "site2: the accuracy of sgd on" in page and "against a promise of 0.3" in page
    assert "one random image of each" in page and "intervals over whole groups" in page
    groups = pd.read_csv(run / "splits.csv").query("split == 'holdout'").group.nunique()
    assert set(promised.holdout) == {groups} and (promised.risk["site2"] > promised.promised_risk["site2"]).all()
    assert {"confusion.png", "reliability_on_site2.png"} <= {path.name for path in (run / "figures").iterdir()}
    assert set(results(run).query("attack == 'fgsm'").n) == {
        15
    }  # A third of 450, at 5 passes for each of 2 predictors.


@pytest.mark.slow
def test_sets_are_added_to_a_finished_run_in_any_format(calib, home, run):
    pixels, labels = random_images(12, 2)
    write_folders(Path("földer 3"), pixels, labels, ["dog", "Sea-Lion"])
    write_parquet(Path("four.parquet"), pixels, labels, ["dog", "sea lion"])
    before = results(run)
    calib("task=evaluate", "run=run", "+test_sets.third=földer 3", "+test_sets.fourth=four.parquet")
    table = results(run).query("predictor == 'sgd' and attack == 'none'").set_index("shift")
    assert set(table.index) == {"clean", "site2", "third", "fourth"}
    assert table.nll["third"] == pytest.approx(table.nll["fourth"], abs=1e-5)
    assert sorted(stored(run, "sgd", Condition("third", source="test_set")).labels) == [1] * 6 + [2] * 6
    shutil.rmtree("földer 3")
    calib("task=evaluate", "run=run", "+test_sets.third=null", "data.slice_columns=[label]", "report.resamples=20")
    after = results(run).query("shift in ('clean', 'site2')").reset_index(drop=True)
    pd.testing.assert_frame_equal(after, before, check_dtype=False)
    assert "third" in set(results(run)["shift"]) and set(pd.read_csv(run / "slices.csv")["column"]) == {"label"}


def test_one_name_never_stands_for_two_sets(calib, home, run):
    pd.read_csv(home / "two/labels.csv")[:30].assign(path=lambda t: f"{home}/two/" + t.path).to_csv("few.csv")
    calib("task=evaluate", "run=run", "+test_sets.site2=few.csv", "method.calibrators=[]")
    assert results(run).query("shift == 'site2'")[["predictor", "n"]].to_numpy().tolist() == [["sgd", 30]]


def test_a_comparison_has_them_and_resamples_groups(calib, run):
    def compared():
        calib("task=report", "runs=[run,twin]", "out=compared", "report.resamples=300", "report.baseline=sgd")
        row = pd.read_csv("compared/comparison.csv").query("suite == 'shifted images (site2)'").iloc[-1]
        return row.accuracy, row.ece_difference_high - row.ece_difference_low

    shutil.copytree(run, "twin")
    mean, by_group = compared()
    assert mean == pytest.approx(results(run).query("shift == 'site2'").accuracy.iloc[-1], abs=1e-5)
    for folder in ("run", "twin"):
        text = (path := Path(folder, "records/attributes.json")).read_text()
        path.write_text(re.sub(r'"groups": \[.*?\]', '"groups": null', text))
    assert compared()[1] < 0.85 * by_group


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("clean=x", "another name"),
        ("Fog=x", "another name"),
        ("a=nowhere", "does not exist"),
        ("a=others", "none match"),
    ],
)
def test_a_bad_set_is_refused_before_any_work(refusal, home, setting, message):
    write_folders(Path("others"), *random_images(4, 2))
    assert message in refusal(*STUDY, f"data.root={home}/one/labels.csv", f"+test_sets.{setting}", "out=new")
    assert not Path("new/checkpoints").exists()


@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_class_weights_leave_the_probabilities_where_they_were(smoothing):
    labels, weights = torch.tensor([0] * 16 + [1] * 3 + [2]), torch.tensor([0.5, 2, 7], dtype=torch.float64)
    best = ((1 - smoothing) * labels.bincount().double() / 20 + smoothing / 3).log().requires_grad_()
    class_weighted_loss(best.expand(20, 3), labels, weights, smoothing, 0).backward()
    assert best.grad.abs().max() < 1e-12
    logits = torch.randn(20, 3, dtype=torch.float64)
    by_hand = -(
        weights[labels]
        * (weights * logits.exp() / (weights * logits.exp()).sum(1, keepdim=True))[range(20), labels].log()
    )
    assert class_weighted_loss(logits, labels, weights, 0, 0).item() == pytest.approx(by_hand.mean().item())


def test_a_study_with_class_weights_predicts_the_true_shares(calib, refusal):
    write_folders(Path("noise"), random_images(300, 2, (3, 8, 8))[0] // 255, (np.arange(300) % 10 == 0) * 1)
    study = [*TINY, "method=sgd", "data=folder", "data.root=noise", "data.shift=0", "trainer.max_epochs=8"]
    calib(*study, "training.class_weights=balanced", "out=weighted")
    calib(*study, "out=plain")
    weighted, plain = (np.exp(stored(Path(each), "sgd", CLEAN).log_probs)[:, 1] for each in ("weighted", "plain"))
    assert 0.03 < weighted.mean() < 0.2 and not np.allclose(weighted, plain)
    assert "has 3 weights, for the 2 classes" in refusal(*study, "training.class_weights=[1,2,3]")
    assert "another loss" in refusal(*study, "training.class_weights=balanced", "method=evidential")


def test_a_class_that_the_model_lacks_counts_against_a_new_guarantee(calib, run):
    rows = write_table(Path("new"), 600, seed=2)
    rows.assign(label=rows.label.mask(rows.index // 3 % 4 == 0, "yak")).to_csv("new/with_yaks.csv", index=False)
    for table in ("labels", "with_yaks"):
        calib(
            "task=calibrate", "bundle=run/bundles/sgd", f"input=new/{table}.csv", "abstention.risk=0.15", f"out={table}"
        )
    without, with_yaks = (load(each).abstention for each in ("labels", "with_yaks"))
    assert None not in (without.threshold, without.set_threshold)
    assert (with_yaks.threshold, with_yaks.set_threshold) == (None, None)


def test_a_bundle_is_calibrated_on_new_images(calib, refusal, run, capsys):
    rows = write_table(Path("new"), 600, seed=2, noise=110)
    command = [
        "task=calibrate",
        "bundle=run/bundles/sgd+temperature",
        "input=new/labels.csv",
        "data.group_column=patient",
    ]
    calib(*command, "out=fitted")
    assert "holdout of 100 groups, of which one random image each counts" in capsys.readouterr().err
    assert "not empty" in refusal(*command, "out=fitted")
    calib(*command, "method.calibrators=[]", "abstention.risk=0.4", "abstention.score=energy", "out=bare")
    probs, labels = answers(run, rows, Path("new"))
    shutil.rmtree(run)

    new, bare = load("fitted"), load("bare")
    pixels, logits = new.read(*("new/" + rows.path)), torch.from_numpy(np.log(probs))
    best = minimize_scalar(lambda t: nll((logits / t).softmax(1), labels), bounds=(0.1, 20)).x
    temperature = new.readout.calibrator.temperature.item()
    assert temperature == pytest.approx(best, rel=0.2)
    assert torch.allclose(new(pixels), (logits / temperature).log_softmax(1), atol=1e-4)
    assert torch.allclose(bare(pixels), logits, atol=1e-4)
    assert [(each.abstention.risk, each.abstention.score) for each in (new, bare)] == [
        (0.3, "one_minus_confidence"),
        (0.4, "energy"),
    ]
    accepted = ~new.abstains(new.predict(pixels)).numpy()
    assert accepted.mean() > 0.2 and (probs.argmax(1) != labels)[accepted].mean() < 0.3
