"""What a report concludes, and the mistakes that it shows."""

import base64
import io
import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import TINY, info, write_table
from PIL import Image
from scipy.special import expit, log_softmax, logit
from scipy.stats import binomtest

from calib_lightning.analysis import Breakdown, results_table
from calib_lightning.analysis.recommendation import recommend
from calib_lightning.analysis.verdict import CalibrationTest
from calib_lightning.analysis.weak_spots import find_weak_spots
from calib_lightning.metrics import run_consistency_test
from calib_lightning.runs import CLEAN, VALIDATION, MemoryRecords, Record, ReportSubject


def record(log_probs, labels, condition=CLEAN):
    return Record(condition, "", np.arange(len(labels)), labels, log_probs, {}, {})


def binary(confidence, correct):
    return record(np.log(np.stack([confidence, 1 - confidence], 1)), 1 - correct)


def drawn(rows, classes, seed=0):
    """Logits, and labels that follow them."""
    generator = np.random.default_rng(seed)
    logits = 3 * generator.normal(size=(rows, classes))
    return logits, (logits + generator.gumbel(size=logits.shape)).argmax(1)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [100, 10_000])
def test_a_calibrated_model_is_accused_one_time_in_twenty(rows):
    trials = 400
    models = (drawn(rows, 4, seed) for seed in range(trials))
    findings = [CalibrationTest.of(record(log_softmax(z, 1), labels)).finding for z, labels in models]
    quiet = findings.count("too few images" if rows == 100 else "calibrated")
    print(f"{rows} images: it fires in {1 - quiet / trials:.1%} of {trials} simulations")
    assert binomtest(trials - quiet, trials, 0.05).pvalue > 0.01


@pytest.mark.parametrize(
    ("truth", "finding"),
    [
        (lambda p: expit(logit(p) / 1.3), "overconfident"),
        (lambda p: expit(logit(p) * 1.3), "underconfident"),
        (lambda p: 1.5 - p, "miscalibrated"),
    ],
)
def test_each_kind_of_miscalibration_is_named(truth, finding):
    confidence = np.linspace(0.51, 0.99, 4000)
    correct = np.diff(np.floor(truth(confidence).cumsum()), prepend=0).astype(int)
    assert CalibrationTest.of(binary(confidence, correct)).finding == finding


def test_the_p_value_is_the_binomial_one_where_that_applies():
    found = run_consistency_test(np.full(200, 0.5), np.arange(200) < 112)
    assert (found.gap, found.p_value) == pytest.approx((-0.06, binomtest(112, 200).pvalue), abs=0.02)


def test_copies_of_an_image_are_no_evidence():
    one, groups = binary(np.full(40, 0.8), (np.arange(40) < 29) * 1), np.arange(40).repeat(20)
    copies = record(one.log_probs[groups], one.labels[groups])
    assert [CalibrationTest.of(copies, each).finding for each in (None, groups)] == ["overconfident", "too few images"]


@pytest.mark.parametrize(
    ("rows", "flaw", "best", "cheapest"),
    [(3000, 1.05, "sgd", "sgd"), (3000, 2, "swagbm", "swagbm"), (30, 1.7, "swagbm", "sgd")],
    ids=["not worth its cost", "worth it", "too few to tell"],
)
def test_the_recommendation_counts_the_cost_and_never_sees_the_test_images(rows, flaw, best, cheapest):
    (logits, labels), records = drawn(rows, 5, 1), MemoryRecords()
    predictors = [info("sgd", passes=1), info("swagbm", passes=30)]
    for predictor, factor in zip(predictors, (flaw, 1), strict=True):
        records.save(predictor, record(log_softmax(factor * logits, 1), labels, VALIDATION))
    records.register(predictors)
    records.describe(ReportSubject("", "", [], ""))
    found = recommend(records)
    assert (found.predictor.name, found.cheapest.name) == (best, cheapest)


def test_the_worst_of_many_equal_classes_is_not_blamed():
    blamed = []
    for seed in range(20):
        (logits, labels), records = drawn(1500, 30, seed), MemoryRecords()
        logits[labels == 7, 7] -= 9 * (seed == 0)
        records.describe(ReportSubject("", "", [*map(str, range(30))], ""))
        records.save(info("sgd"), record(log_softmax(logits, 1), labels))
        records.register([info("sgd")])
        spot = find_weak_spots(records, results_table(records, 0, {}), Breakdown.of(records, 0, {}), info("sgd"))[
            "class"
        ]
        blamed += [spot.name] * spot.is_clearly_worse
    assert blamed[0] == "class 7" and len(blamed) <= 3


@pytest.fixture(scope="module")
def home(tmp_path_factory, calib):
    folder = tmp_path_factory.mktemp("verdict")
    rows = write_table(folder / "data", 300, noise=30).assign(split=["train"] * 210 + ["test"] * 90)
    rows.loc[[216, 225], "label"] = "dog"  # They are cats.
    rows.to_csv(folder / "data/labels.csv", index=False)
    study = [
        *TINY,
        "method=sgd",
        "data=csv",
        f"data.root={folder}/data/labels.csv",
        "data.limit_test=null",
        "data.shift=0",
    ]
    study += ["corruption=contrast", "corruption.severities=5", "attack=fgsm", "attack.budgets=0.3", "attack.limit=20"]
    calib(
        *study,
        "data.holdout=0.35",
        "data.group_column=false",
        "abstention.risk=0.1",
        f"out={folder}/run",
        figures="built",
    )
    return folder


@pytest.fixture
def run(home):
    return Path(shutil.copytree(home / "run", "my run"))


def test_the_verdict_agrees_with_the_tables_and_fits_one_screen(calib, run, capsys):
    calib("task=report", "runs=my run", "report.resamples=20")
    printed, verdict = capsys.readouterr().out, json.loads((run / "summary.json").read_text())
    own = f"predictor == '{verdict['recommended']}'"
    table, promised = (pd.read_csv(run / name).query(own) for name in ("results.csv", "abstention.csv"))
    assert verdict["clean"]["accuracy"] == pytest.approx(table.accuracy.iloc[0]) and verdict["abstention"]["guaranteed"]
    assert [verdict["abstention"][key] for key in ("coverage", "risk")] == pytest.approx(
        promised[["coverage", "risk"]].iloc[0]
    )
    assert verdict["worst"]["attack"]["accuracy"] == pytest.approx(table.accuracy.iloc[-1])
    assert printed.split()[:3] == ["*", "Ready", "to"] and len(printed.splitlines()) <= 28
    page = (run / "report.html").read_text()
    assert page.index("We recommend") < page.index("<table") and verdict["next_command"] in printed
    assert shlex.split(verdict["next_command"])[1:] == [
        "task=export",
        f"bundle=my run/bundles/{verdict['recommended']}",
        "out=model.onnx",
    ]


def test_wrong_labels_come_first_with_their_own_pictures(home, run):
    wrong = {"images/0216.png", "images/0225.png"}
    mistakes, suspects = pd.read_csv(run / "mistakes.csv"), pd.read_csv(run / "label_errors.csv")
    assert set(mistakes.path[:2]) == wrong == set(suspects.path[:2]) and set(suspects.predicted[:2]) == {"cat"}
    shown = re.findall(r'base64,([^"]*)" alt="">dog → cat[^<]*<small>([^<]*)', (run / "report.html").read_text())
    assert wrong <= {path for _, path in shown}
    for content, path in shown:
        thumbnail = Image.open(io.BytesIO(base64.b64decode(content))).resize((16, 16), Image.Resampling.BOX)
        assert np.abs(np.asarray(thumbnail, float) - np.asarray(Image.open(home / "data" / path))).mean() < 6


def test_private_images_stay_out_until_they_are_asked_for(calib, run):
    def shown():
        return "image/jpeg" in (run / "report.html").read_text(), len([*run.glob("figures/*examples*.png")])

    assert shown() == (True, 2)
    calib("task=report", "runs=my run", "report.images=false", "report.resamples=0", figures="built")
    assert shown() == (False, 0) and "images/0216.png" in (run / "report.html").read_text()
    calib("task=evaluate", "run=my run", "report.resamples=0")
    assert shown() == (False, 0) and '"thumbnails": [[' not in (run / "records/mistaken.json").read_text()
    calib("task=evaluate", "run=my run", "report.resamples=0", "report.images=true")
    assert shown()[0]


def test_a_scored_file_gets_row_ids_and_a_next_command_that_works(calib):
    logits, labels = drawn(400, 3)
    logits[17], labels[17] = [30, 0, 0], 2
    table = (
        pd.DataFrame(logits).add_prefix("logit_").assign(id=[f"<b>{row}" for row in range(400)], **{"my truth": labels})
    )
    table.to_csv("a b.csv", index=False)
    Path("out").mkdir()
    calib("task=score", "file=a b.csv", "score.label='my truth'", "out=out", "report.resamples=0")
    assert pd.read_csv("out/label_errors.csv").loc[0, ["row", "path", "probably_wrong"]].tolist() == [17, "<b>17", True]
    assert "<small>&lt;b&gt;17" in Path("out/report.html").read_text()
    verdict = json.loads(Path("out/summary.json").read_text())
    assert verdict["recommended"] == "model" and verdict["abstention"]["threshold"] is None

    Path("out/summary.json").write_text("{}")
    calib(*shlex.split(verdict["next_command"])[1:], "out=out", "report.resamples=0")
    assert Path("out/summary.json").read_text() == "{}" and Path("out/abstention.csv").exists()


def test_a_study_that_is_typed_again_keeps_its_images_private(calib):
    for settings in (["report.images=false"], []):
        calib(*TINY, "method=sgd", "trainer.max_epochs=1", "out=run", *settings)
        assert "image/jpeg" not in Path("run/report.html").read_text()
