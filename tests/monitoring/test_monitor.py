"""`task=monitor`, `adapt=true`, `tta=flip` and unknown images, from the command line."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import CLASSES, TINY, results, stored, to_pil, write_table
from PIL import Image

from calib_lightning import load
from calib_lightning.monitoring import assessment
from calib_lightning.runs import Condition

STUDY = [
    "data=csv",
    "data.group_column=false",
    "data.batch_size=16",
    "data.holdout=0.2",
    "data.validation=0.2",
    "data.shift=1",
    "model.widths=[6]",
]
STUDY += ["trainer.max_epochs=4", "method=swag", "method.members=2", "method.predictors=swag", "report.resamples=0"]
STUDY += ["corruption=brightness", "corruption.severities=5", "attack=fgsm", "attack.budgets=2/255", "attack.limit=10"]
STUDY += ["abstention.risk=0.2", "abstention.set_coverage=0.7", "abstention.per_class=true"]
OLD = Path(__file__).parents[1] / "pinned/format1"


@pytest.fixture(scope="module", autouse=True)
def _adapting_tints():
    """These classes are tints, so by default adaptation would decline to take a tint off them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(assessment, "MOST_CLASS_SIGNAL", np.inf)
        yield


@pytest.fixture(scope="module")
def root(calib, tmp_path_factory):
    """A run, images like its own in `same`, and images from a redder camera in `red`."""
    root = tmp_path_factory.mktemp("monitored")
    write_table(root / "own", 600, noise=40)
    write_table(root / "same", 150, seed=1, noise=40)
    write_table(root / "red", 240, seed=2, noise=40)
    for path in (root / "red/images").iterdir():
        Image.fromarray((np.array(Image.open(path)) + np.array([55, 0, 0])).clip(0, 255).astype(np.uint8)).save(path)
    scores = "uncertainty_scores=[mahalanobis,max_logit_pnorm,novelty]"
    others = [f"+test_sets.red={root / 'red/labels.csv'}", "ood=digits", "data.limit_test=120", scores]
    calib(
        *STUDY,
        *others,
        f"data.root={root / 'own/labels.csv'}",
        "adapt=true",
        "tta=flip",
        "name=mine",
        f"out={root / 'run'}",
        figures="built",
    )
    return root


def monitor(calib, bundle, images, *settings, figures=False):
    calib("task=monitor", f"bundle={bundle}", f"input={images}", "out=watch", *settings, figures=figures)
    return json.loads(Path("watch/monitor.json").read_text())


def accuracy(table, folder):
    return (pd.read_csv(table).label == pd.read_csv(folder / "labels.csv").label).mean()


def test_adapted_predictors_have_rows_of_their_own_and_no_attack_guarantee_or_bundle(root):
    table, names = results(root / "run"), ["mine", "mine+temperature", "mine+flip", "mine+flip+temperature"]
    adapted = table[table.predictor.str.endswith("+adapt")]
    assert set(adapted.predictor) == {"mine+adapt", "mine+flip+adapt"} and set(adapted.attack) == {"none"}
    assert set(table.predictor[table.attack == "fgsm"]) == set(names)
    assert set(pd.read_csv(root / "run/abstention.csv").predictor) == set(names)
    assert {path.name for path in (root / "run/bundles").iterdir()} == {*names, "_shared"}
    assert "adapt" not in json.loads((root / "run/summary.json").read_text())["recommended"]

    own, plain = (
        table.query(f"predictor == 'mine+{each}' and attack == 'none'").set_index("shift")
        for each in ("adapt", "temperature")
    )
    assert own.adaptation["clean"] == "declined" and own.nll["clean"] == pytest.approx(plain.nll["clean"], abs=1e-5)
    assert "BatchNorm" in own.adaptation["red"] and own.accuracy["red"] > plain.accuracy["red"] + 0.1
    assert (
        set(own.index) == {"clean", "red", "brightness"} and "What it moved" in (root / "run/report.html").read_text()
    )


def test_flip_averages_the_probabilities_of_an_image_and_its_mirror_image(root):
    plain, flipped = (load(root / "run/bundles" / name) for name in ("mine", "mine+flip"))
    record = stored(root / "run", "mine+flip", Condition("red", source="test_set"))
    pixels = plain.read(*(root / f"red/images/{row:04}.png" for row in record.ids))
    expected = (plain(pixels).exp() + plain(pixels.flip(3)).exp()) / 2
    torch.testing.assert_close(flipped(pixels).exp(), expected)
    np.testing.assert_allclose(np.exp(record.log_probs), expected, atol=1e-5)
    assert flipped.passes == 4 and (expected - plain(pixels).exp()).abs().max() > 1e-3
    assert [
        json.loads((root / f"run/bundles/{name}/bundle.json").read_text())["predictor"].get("mirrors")
        for name in ("mine", "mine+flip")
    ] == [False, True]


def test_fitted_scores_detect_outliers_and_can_be_abstained_by(calib, root):
    found = pd.read_csv(root / "run/ood.csv").query("predictor == 'mine'").set_index("score").auroc
    assert {"mahalanobis", "max_logit_pnorm", "novelty"} < set(found.index) and found["novelty"] > 0.7
    shutil.copytree(root / "run", "run")
    calib("task=report", "runs=run", "abstention.score=novelty", "report.resamples=0")
    calib("task=export", "bundle=run/bundles/mine+flip", "out=model.pt2")
    record, bundle = stored(root / "run", "mine+flip"), load("run/bundles/mine+flip")
    pixels = bundle.read(*(root / f"own/images/{row:04}.png" for row in record.ids))
    _, novelty, abstains = torch.export.load("model.pt2").module()(pixels)
    np.testing.assert_allclose(novelty, record.uncertainties["novelty"], atol=1e-3)
    assert abstains.tolist() == bundle.abstains(bundle.predict(pixels)).tolist()


def test_a_bundle_has_a_set_threshold_for_each_class(root):
    bundle, record = load(root / "run/bundles/mine"), stored(root / "run", "mine")
    sets = bundle.sets(bundle.predict(bundle.read(*(root / f"own/images/{row:04}.png" for row in record.ids))))
    row = pd.read_csv(root / "run/abstention.csv").set_index("predictor").loc["mine"].iloc[0]
    lowest = min(sets[record.labels == label, label].float().mean() for label in range(3))
    assert len(set(bundle.abstention.set_threshold)) == 3 and 0.6 < lowest == pytest.approx(row.lowest_class_coverage)


def test_like_images_raise_no_alarm(calib, root, capsys):
    found = monitor(calib, root / "run/bundles/mine+temperature", root / "same")
    calib("task=predict", f"bundle={root / 'run/bundles/mine+temperature'}", f"input={root / 'same'}", "out=plain.csv")
    assert (
        found["drift"] is False
        and list(found["class_shares"]) == CLASSES
        and "no guarantee" in " ".join(capsys.readouterr().out.split())
    )
    assert found["estimated_accuracy_low"] < accuracy("plain.csv", root / "same") <= found["estimated_accuracy_high"]
    assert (
        found["unknown_share"] == pytest.approx(pd.read_csv("plain.csv").unknown.mean())
        and found["unknown_share"] < 0.12
    )
    calib(
        "task=predict",
        f"bundle={root / 'run/bundles/mine+temperature'}",
        f"input={root / 'same'}",
        "out=same.csv",
        "adapt=true",
    )
    assert (
        "Adaptation declined" in capsys.readouterr().err
        and Path("same.csv").read_text() == Path("plain.csv").read_text()
    )


def test_from_an_alarm_to_a_new_guarantee(calib, root, capsys):
    calib("task=export", f"bundle={root / 'run/bundles/mine'}", "out=alone")
    found = monitor(calib, "alone", root / "red", "monitor.to_label=200", figures="built")
    for name, adapts in (("plain", False), ("adapted", True)):
        calib("task=predict", "bundle=alone", f"input={root / 'red'}", f"out={name}.csv", f"adapt={adapts}")
    before, printed = accuracy("plain.csv", root / "red"), capsys.readouterr()
    assert found["drift"] is True and found["estimated_accuracy_low"] < before < found["estimated_accuracy_high"]
    assert (
        accuracy("adapted.csv", root / "red") > before + 0.1
        and "moved BatchNorm" in printed.err
        and "no guarantee" in printed.err
    )
    assert Path("watch/report.html").read_text().count("data:image/jpeg") == 18

    table, truth = pd.read_csv("watch/to_label.csv"), pd.read_csv(root / "red/labels.csv")
    rows = [int(Path(path).stem) for path in table.path]
    assert len(set(rows)) == 200 and rows != sorted(rows) and table.label.isna().all()
    table.assign(label=truth.label[rows].tolist()).to_csv("watch/to_label.csv", index=False)
    (command,) = (line.split()[1:] for line in printed.out.splitlines() if "task=calibrate" in line)
    calib(*command)
    filled = Path("watch/to_label.csv").read_bytes()
    assert load("watch/bundle").abstention.threshold is not None
    assert monitor(calib, "watch/bundle", root / "red", "report.images=false")["drift"] is False
    assert (
        Path("watch/to_label.csv").read_bytes() == filled
        and "data:image/jpeg" not in Path("watch/report.html").read_text()
    )


def test_strange_images_are_shown_and_unknown(calib, root):
    shutil.copytree(root / "same/images", "new")
    to_pil(np.zeros((3, 16, 16), np.uint8) + np.array([[[0]], [[255]], [[255]]], np.uint8)).save("new/<i>cyan.png")
    strangest = monitor(calib, root / "run/bundles/mine", ".", figures=True)["strangest"]
    assert [each["unknown"] for each in strangest if each["path"].endswith("<i>cyan.png")] == [True]
    assert "&lt;i&gt;cyan.png" in Path("watch/report.html").read_text()
    assert monitor(calib, root / "run/bundles/mine", ".")["images"] == 151  # Its own figures are no input.
    bundle = load(root / "run/bundles/mine")
    assert bundle.unknown(bundle.read("new/<i>cyan.png", "new/0001.png")).tolist() == [True, False]


def test_a_table_gives_the_images_and_their_groups(calib, root):
    rows = pd.read_csv(root / "same/labels.csv").drop(columns="label")
    rows.assign(path=[root / "same" / path for path in rows.path]).to_csv("new.csv", index=False)
    found = monitor(calib, root / "run/bundles/mine", "new.csv")
    assert (found["images"], found["independent"]) == (150, 50) and "count as 50" in found["sentences"][0]
    assert monitor(calib, root / "run/bundles/mine", "new.csv", "data.group_column=false")["independent"] == 150
    for name, given in (("table", "new.csv"), ("folder", root / "same")):
        calib("task=predict", f"bundle={root / 'run/bundles/mine'}", f"input={given}", f"out={name}.csv")
    assert Path("table.csv").read_text() == Path("folder.csv").read_text()


def test_black_frames_get_a_request_for_labels_and_no_figure(calib, root, capsys):
    Path("black").mkdir()
    for number in range(40):
        Image.new("RGB", (16, 16)).save(f"black/{number}.png")
    found = monitor(calib, root / "run/bundles/mine", "black", figures="built")
    assert found["drift"] and found["estimated_accuracy"] is None and found["no_estimate_because"]
    printed = " ".join(capsys.readouterr().out.split())
    assert "accuracy on them is unknown" in printed and "fill in the labels" in printed


def test_a_bundle_adapts_in_python(root):
    bundle, labels = load(root / "run/bundles/mine"), torch.arange(240) // 3 % 3
    red, same = (bundle.read(*sorted((root / name / "images").iterdir())) for name in ("red", "same"))
    before, after = ((each(red).argmax(1) == labels).float().mean() for each in (bundle, bundle.adapted(red)))
    assert after > before + 0.1 and bundle.adapted(same) is bundle


def test_refusals(calib, refusal, root, capsys):
    given = f"bundle={root / 'run/bundles/mine'}", f"input={root / 'red/images/0000.png'}"
    assert "at least 30" in refusal("task=monitor", *given, "out=few") and not Path("few").exists()
    assert "holds a run" in refusal("task=monitor", *given, f"out={root / 'run'}")
    calib("task=predict", *given, "adapt=true", "unknown_rate=0.001", "out=one.csv")
    printed = capsys.readouterr().err
    assert (
        "at least 30" in printed
        and "no unknown_rate under 0.011" in printed
        and pd.read_csv("one.csv").unknown.isna().all()
    )
    audit = "task=evaluate", "model=custom", "model._target_=spies.smooth", "model.mean=[0]", "model.std=[1]"
    assert "data.calibration" in refusal(*audit, "adapt=true")
    assert "would be called sgd+flip" in refusal(*TINY, "tta=flip", "name=sgd+flip")
    calib("task=export", given[0], "out=alone")
    manifest = json.loads(Path("alone/bundle.json").read_bytes())
    Path("alone/bundle.json").write_text(json.dumps(manifest | {"reference": {"files": [], "state": {}}}))
    assert "copy the bundle again" in refusal("task=monitor", "bundle=alone", given[1])
    earlier = shutil.copytree(OLD.parent / "format2/runs/folder/bundles", "earlier")
    for name in ("reference.json", "trained_on.json"):
        for damaged in ("[]", '{"format": 1}', '{"format": 1, "reference": {}, "trained_on": "!"}'):
            Path(earlier, "sgd", name).write_text(damaged)
            assert "damaged" in refusal("task=predict", "bundle=earlier/sgd", given[1])
        Path(earlier, "sgd", name).unlink()


def test_an_older_bundle_predicts_and_is_told_how_to_get_the_statistics(calib, refusal, root, capsys):
    run = shutil.copytree(OLD / "runs/adam", "run")
    given, manifest = (
        (f"bundle={run}/bundles/adam", f"input={root / 'same'}"),
        Path(run, "bundles/adam/bundle.json").read_bytes(),
    )
    calib("task=predict", *given, "out=old.csv")
    assert "task=evaluate run=" in capsys.readouterr().err and pd.read_csv("old.csv").unknown.isna().all()
    assert "task=evaluate run=" in refusal("task=monitor", *given) and "task=calibrate" in refusal(
        "task=predict", *given, "adapt=true"
    )
    calib("task=evaluate", f"run={run}")
    assert monitor(calib, f"{run}/bundles/adam", root / "same")["drift"] is True
    before, after = json.loads(manifest), json.loads(Path(run, "bundles/adam/bundle.json").read_bytes())
    assert all(before[key] == after[key] for key in ("digest", "files", "check"))


def test_runs_that_adapt_are_compared(calib, root):
    calib("task=report", f"runs=[{root / 'run'}]", "out=compared", "report.resamples=10", figures="built")
    rows = pd.read_csv("compared/comparison.csv")
    assert {"mine+adapt", "mine+flip", "mine+flip+adapt"} < set(rows.predictor)
