"""Corrupted and out-of-distribution images in a study."""

import shutil
import weakref
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import SWAGBM, random_images, request, results, to_pil, write_folders
from PIL import Image
from sklearn.metrics import roc_auc_score

from calib_lightning.analysis import split_into_benchmarks
from calib_lightning.base import Resize
from calib_lightning.corruptions import COMMON_CORRUPTIONS, corrupt
from calib_lightning.data import make_splits
from calib_lightning.evaluation import corrupted, corrupted_sets, inference
from calib_lightning.methods import sampler
from calib_lightning.runs import CLEAN, Condition, RunFolder

STUDY = [*SWAGBM, "method.predictors=[sgd,swagbm]", "method.calibrators=[]", "trainer.max_epochs=8"]


@pytest.fixture(scope="module")
def trained(calib, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained") / "run"
    calib(*STUDY, "task=train", f"out={folder}")
    return folder


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


@pytest.fixture
def evaluate(calib, run):
    def evaluate(*overrides, figures=False):
        calib("task=evaluate", f"run={run}", "report.resamples=0", *overrides, figures=figures)
        return results(run)

    return evaluate


def evaluation_sets(*overrides):
    settings = request(*overrides)
    return corrupted_sets(settings.corruption, settings.data, make_splits(settings.data, torch.device("cpu")))


def pixels_of(eval_set):
    return torch.cat(list(eval_set.chunks(eval_set.load())))


@pytest.mark.parametrize(
    ("overrides", "names", "severities"),
    [
        ([], ["gaussian_noise", "defocus_blur", "fog", "jpeg_compression"], [1, 3, 5]),
        (["corruption=none"], [], []),
        (["corruption=common", "corruption.severities=5"], COMMON_CORRUPTIONS, [5]),
        (["corruption=[fog,snow]", "corruption.severities=[4,2]"], ["snow", "fog"], [2, 4]),
        (["corruption=spatter"], ["spatter"], [1, 2, 3, 4, 5]),
    ],
)
def test_selections(overrides, names, severities):
    assert request(*overrides).corruption.chosen() == [(name, severity) for name in names for severity in severities]


def test_selections_that_overlap_count_once():
    assert len(request("corruption=[all,quick,fog]").corruption.chosen()) == 95


def test_an_images_corruption_does_not_depend_on_batches_or_limits(monkeypatch):
    choice = "corruption=[glass_blur,shot_noise]", "corruption.severities=4"
    whole = [pixels_of(eval_set) for eval_set in evaluation_sets(*choice)]
    monkeypatch.setattr(inference, "_CPU_CHUNK", 7)
    other = evaluation_sets(*choice, "data.eval_batch_size=5", "corruption.limit=30", "data.resident_gb=0", "seed=9")
    for expected, eval_set in zip(whole, other, strict=True):
        assert torch.equal(pixels_of(eval_set), expected[:30])
    images = other[0].load()
    assert torch.equal(corrupt(next(images.batches(30)), "shot_noise", 4, ids=images.rows), whole[0][:30])


@pytest.mark.slow
def test_each_batch_and_member_is_made_once_and_an_interruption_loses_one_condition(evaluate, run, monkeypatch):
    made, refreshed, alive, refresh = Counter(), [], [], sampler.refresh_batchnorm

    def counted(pixels, name, severity, *arguments, **options):
        assert not any(batch() is not None for batch in alive)  # Earlier conditions' images are gone.
        made[name, severity] += 1
        if made.total() == 5:
            raise KeyboardInterrupt
        alive.append(weakref.ref(batch := corrupt(pixels, name, severity, *arguments, **options)))
        return batch

    monkeypatch.setattr(corrupted, "corrupt", counted)
    monkeypatch.setattr(sampler, "refresh_batchnorm", lambda *arguments: refreshed.append(1) or refresh(*arguments))
    with pytest.raises(SystemExit, match="130"):
        evaluate("corruption=quick", "method.calibrators=[temperature]")
    table = evaluate(figures="built")
    assert (len(table), len(refreshed)) == (4 * 13, 3)
    assert len(made) == 12 and made - Counter(made.keys()) == {("defocus_blur", 3): 1}
    assert set(table[table.severity > 0].source) == {"generated"} and set(table.constants) == {"none", "cifar"}
    assert {"severity_generated_cifar", "examples_generated_cifar", "reliability_families_generated_cifar"} < {
        path.stem for path in (run / "figures").iterdir()
    }


@pytest.mark.slow
def test_conditions_add_up_and_records_are_reused_only_for_the_same_images(evaluate, tmp_path):
    frost = "corruption=frost", "corruption.severities=5"
    first = evaluate(*frost).query("shift == 'frost'")
    Image.new("RGB", (300, 300), "white").save(tmp_path / "white.png")
    for override, note in (("corruption.seed=1", "drawn"), (f"corruption.frost_photographs={tmp_path}", "photographs")):
        rows = evaluate(*frost, override).query("shift == 'frost'")
        assert list(rows.frost) == [note] * 2 and (rows.nll != first.nll).all()
    rows = evaluate(*frost, "corruption.constants=imagenet", "corruption.limit=20").query("predictor == 'sgd'")
    assert rows[["constants", "n"]].values.tolist() == [["none", 60], ["cifar", 60], ["imagenet", 20]]


@pytest.mark.slow
def test_a_report_draws_the_corruptions_asked_for_and_leaves_no_old_figure(calib, evaluate, run):
    evaluate("corruption=[fog,snow]", "corruption.severities=1", "report.corruptions=snow", figures="built")
    (run / "figures/mine.png").touch()
    calib("task=report", f"runs={run}", "report.corruptions=[fog]", "report.resamples=0", figures="built")
    names = "reliability_fog_generated_cifar.png", "reliability_snow_generated_cifar.png", "mine.png"
    assert [(run / "figures" / name).exists() for name in names] == [True, False, True]


def write_arrays(root, count=10, classes=10, repeat_labels=True, names=("fog",)):
    """Every pixel of a row holds the row's number."""
    root.mkdir(exist_ok=True)
    for name in names:
        np.save(
            root / name,
            np.arange(5 * count, dtype=np.uint8)[:, None, None, None].repeat(32, 1).repeat(32, 2).repeat(3, 3),
        )
    np.save(root / "labels", np.tile(np.arange(count, dtype=np.uint8) % classes, 5 if repeat_labels else 1))


@pytest.mark.parametrize("repeat_labels", [True, False])
def test_severity_three_of_fifty_rows_is_rows_20_to_29(tmp_path, repeat_labels):
    write_arrays(tmp_path, repeat_labels=repeat_labels)
    (eval_set,) = evaluation_sets("corruption=fog", "corruption.severities=3", f"corruption.root={tmp_path}")
    rows = pixels_of(eval_set)[:, 0, 0, 0].numpy()
    assert sorted(rows) == list(range(20, 30))
    assert (eval_set.load().labels == rows - 20).all()
    assert isinstance(eval_set.load().source.pixels, np.memmap)


def test_bad_published_arrays_are_named_before_any_work(refusal, tmp_path):
    root = tmp_path / "CIFAR-10-C"
    write_arrays(root, names=("fog", "snow"))
    command = "corruption=[fog,snow]", f"corruption.root={root}"
    assert "frost.npy is missing" in refusal("corruption=frost", command[1])
    np.save(root / "fog", np.load(root / "snow.npy")[:49])
    assert "fog.npy has 49 rows, but 5 severities of 10 images make 50" in refusal(*command)
    (root / "fog.npy").write_bytes((root / "snow.npy").read_bytes()[:-1])
    assert "fog.npy is cut short" in refusal(*command)
    write_arrays(root, count=20, classes=20, names=("fog", "snow"))
    assert "has 20 classes, but the run's data has 10" in refusal(*command)
    assert not (tmp_path / "outputs").exists()


def test_published_folders_are_not_cropped_again(tmp_path):
    write_folders(tmp_path / "clean", *random_images(12, 3, (3, 30, 40)))
    bordered = np.zeros((3, 224, 224), np.uint8)
    bordered[0, [0, -1]] = bordered[0, :, [0, -1]] = 255
    for severity in (1, 2):
        write_folders(tmp_path / f"C/weather/fog/{severity}", [bordered] * 2, [2, 1])
    overrides = [
        *("data=folder", f"data.root={tmp_path / 'clean'}", "data.image_size=224"),
        *("corruption=fog", f"corruption.root={tmp_path / 'C'}", "corruption.severities=[1,2]"),
    ]
    settings = request(*overrides)
    splits = make_splits(settings.data, torch.device("cpu"), Resize(224, 0.875))
    eval_set = corrupted_sets(settings.corruption, settings.data, splits)[0]
    assert (pixels_of(eval_set).numpy() == bordered).all()
    assert sorted(eval_set.load().labels) == [1, 2]
    assert (
        pixels_of(evaluation_sets(*overrides, "data.image_size=112")[0])[0, 0, 0, 50] > 80
    )  # Resized, and still whole.

    with pytest.raises(ValueError, match="fog/3 is missing"):
        evaluation_sets(*overrides, "corruption.severities=3")
    (tmp_path / "C/weather/fog/2/class002/0000.png").unlink()
    with pytest.raises(ValueError, match=r"fog/2 in .* has 1 images, but fog/1 has 2"):
        evaluation_sets(*overrides)
    write_folders(tmp_path / "C/weather/fog/2", [bordered], [7])
    with pytest.raises(ValueError, match="class007 is not a class"):
        evaluation_sets(*overrides)


def test_published_and_generated_are_never_pooled(evaluate, run, tmp_path):
    write_arrays(tmp_path / "C")
    evaluate("corruption=fog", "corruption.severities=[1,2]")
    table = evaluate("corruption=fog", "corruption.severities=[1,2]", f"corruption.root={tmp_path / 'C'}")
    expected = table[table.severity > 0].groupby(["source", "predictor"]).nll.mean()
    summary = pd.read_csv(run / "corruptions.csv").query("corruption == 'mean_common'")
    assert len(expected) == 4
    pd.testing.assert_series_equal(summary.set_index(["source", "predictor"]).nll, expected)
    page = (run / "report.html").read_text()
    assert "Corrupted images (published)" in page and "Corrupted images (generated)" in page


def test_the_corruption_error_by_hand():
    accuracies = {
        "sgd": {"fog": [0.9, 0.7], "snow": [0.6, 0.4], "contrast": [1, 1], "spatter": [0.5, 0.5], "frost": [0, 0]},
        "swag": {"fog": [0.9, 0.9], "snow": [0.7, 0.5], "contrast": [1, 0.8], "spatter": [0, 0]},
    }
    rows = [
        {"predictor": name, "shift": shift, "severity": index + 1, "accuracy": accuracy}
        for name, by_shift in accuracies.items()
        for shift, values in by_shift.items()
        for index, accuracy in enumerate(values)
    ]
    table = pd.DataFrame(rows).assign(attack="none", source="generated", constants="cifar", inputs="", nll=1.0, ece=0.0)
    (benchmark,) = split_into_benchmarks(table, "sgd")
    means = benchmark.by_corruption()
    assert benchmark.left_out == 2  # Frost, which only the baseline has.
    assert means.loc["mean_common"].accuracy.tolist() == pytest.approx([2.3 / 3, 2.4 / 3])
    assert means.loc["mean_common"].corruption_error.tolist() == pytest.approx([1, (0.2 / 0.4 + 0.8 / 1.0) / 2])
    assert means.loc["mean_extra"].corruption_error.tolist() == pytest.approx([1, 2])


def test_outlier_detection(evaluate, run, tmp_path):
    (tmp_path / "loose").mkdir()
    for index, image in enumerate(random_images(15, 1, (3, 20, 50))[0]):
        to_pil(image).save(tmp_path / f"loose/{index}.png")
    table = evaluate("corruption=none", "ood=folder", "ood.folder.root=loose", "report.resamples=20")
    assert table.query("shift == 'ood_folder'")[["n", "accuracy"]].fillna(-1).values.tolist() == [[15, -1]] * 2
    scores = pd.read_csv(run / "ood.csv").set_index(["predictor", "score"])
    assert set(scores.loc["sgd"].index) == {"entropy", "one_minus_confidence"}
    assert len(scores.loc["swagbm"]) == 4 and set(scores.positive) == {"in_distribution"}

    records = RunFolder(run).records
    conditions = CLEAN, Condition("ood_folder", source="ood")
    confidence = np.concatenate([records.load(records.predictors()[1], c).log_probs.max(1) for c in conditions])
    expected = roc_auc_score(np.repeat([1, 0], [60, 15]), confidence)
    assert scores.auroc["swagbm", "one_minus_confidence"] == pytest.approx(expected)
    assert "In-distribution is the positive class" in (run / "report.html").read_text()
