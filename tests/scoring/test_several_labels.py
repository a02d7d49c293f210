"""`task=score` with several 0/1 labels, each a two-class problem."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from helpers import CONF
from scipy.special import expit
from sklearn.metrics import average_precision_score, precision_score, recall_score, roc_auc_score

from calib_lightning import Results, UserError
from calib_lightning.metrics import ScreenedLabel, summarise_macro_average, summarise_screening
from calib_lightning.runs import CLEAN, HOLDOUT, VALIDATION, RunFolder, records_by_label
from calib_lightning.scoring import ScoreSettings, read_several_labels

DEFAULTS = yaml.safe_load((CONF / "config.yaml").read_text())["score"]
NAMES = ["crack", "dent", "rust"]
SCORE = "task=score", "file=f.csv", "score.label=[crack,dent,rust]", "report.resamples=50", "out=run"
PROBS = np.array([[0.9, 0.2], [0.25, 0.75], [0.6, 0.7], [0.1, 0.3]])
LABELS = np.array([[1, 0], [0, 1], [1, 1], [0, 0]])


def simulated(rows=1500, seed=0):
    """Three labels of falling prevalence, three rows to a patient, and probabilities that are too extreme."""
    generator = np.random.default_rng(seed)
    logits = generator.normal([-1, -2, -3], 2, (rows, 3))
    table = pd.DataFrame((generator.random((rows, 3)) < expit(logits)).astype(int), columns=NAMES)
    table[[f"prob_{name}" for name in NAMES]] = expit(2 * logits + 1)
    return table.assign(patient=np.arange(rows) // 3)


def read(content, labels=None, **settings):
    Path("f.csv").write_text(content)
    if labels:
        Path("y.txt").write_text(labels)
    return read_several_labels(Path("f.csv"), labels and Path("y.txt"), ScoreSettings(**DEFAULTS | settings))


def csv(*parts, **options):
    """The text of a file from pairs of headers and their columns."""
    tables = [pd.DataFrame(values, columns=headers.split(",")) for headers, values in parts]
    return pd.concat(tables, axis=1).to_csv(index=False, **options)


def summary():
    return json.loads(Path("run/summary.json").read_text())


def as_the_manual_says(rule, p):
    with np.errstate(divide="ignore"):
        log_p, log_not_p = np.nan_to_num(np.log([p, 1 - p]), neginf=rule["log_of_zero"])
    return np.clip(rule["a"] * log_p - rule["b"] * log_not_p + rule["c"], -1000, 1000)


IDS = np.array([["a.png"], ["b.png"], ["c.png"], ["d.png"]])
BOTH = {"label": ["cat", "dog"]}
LAYOUTS = {
    "a list": (csv(("cat,dog", LABELS), ("prob_dog,prob_cat", PROBS[:, ::-1])), None, BOTH),
    "a glob": (csv(("label_cat,label_dog", LABELS), ("dog,cat", PROBS[:, ::-1])), None, {"label": "label_*"}),
    "endings": (
        csv(("cat_true,dog_true", LABELS), ("Cat (%),Dog (%)", 100 * PROBS)),
        None,
        {"label": "*_true", "values": "percent"},
    ),
    "other stems": (csv(("has_cat,has_dog", LABELS), ("net_cat,net_dog", PROBS)), None, {"label": "has_*"}),
    "words": (csv(("cat,dog", np.where(LABELS, "Yes", "no")), ("p_cat,p_dog", PROBS)), None, BOTH),
    "logits": (csv(("cat,dog", LABELS == 1), ("cat_score,dog_score", np.log(PROBS / (1 - PROBS)))), None, BOTH),
    "beside answers": (
        csv(("cat,dog", LABELS), ("pred_cat,pred_dog", PROBS.round()), ("p_cat,p_dog", PROBS)),
        None,
        BOTH,
    ),
    "in order": (csv(("cat,dog", LABELS), ("u,v", PROBS)), None, BOTH | {"columns": ["u", "v"]}),
    "two files": (csv(("id", IDS), ("cat,dog", PROBS)), csv(("id", IDS[::-1]), ("dog,cat", LABELS[::-1, ::-1])), BOTH),
    "a list of files with no header": (
        csv(("Image Index", IDS), ("prob_cat,prob_dog", PROBS)),
        csv(("id", IDS[::-1]), ("cat,dog", LABELS[::-1]), header=False, sep=" "),
        {"label": "column_*", "columns": "prob_*"},
    ),
    "no headers": (
        csv(("a,b", PROBS), header=False),
        csv(("a,b", LABELS), header=False),
        {"label": "*", "classes": ["cat", "dog"]},
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_label_gets_its_own_column(layout):
    content, labels, settings = LAYOUTS[layout]
    by_name = read(content, labels, **settings).by_name
    assert list(by_name) == ["cat", "dog"]
    assert pytest.approx(PROBS) == np.exp([label.log_probs[:, 1] for label in by_name.values()]).T
    assert np.transpose([label.labels for label in by_name.values()]).tolist() == LABELS.tolist()


CHEXPERT = "cat,dog,p_cat,p_dog\n1.0,,0.9,0.2\n-1.0,1.0,0.25,0.75\n0.0,0.0,0.6,0.7\n"


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        (CHEXPERT, {}, "row 3 of f.csv has −1 in the label 'cat': set score.uncertain=skip"),
        (CHEXPERT, {"uncertain": 0}, "row 2 of f.csv is empty in the label 'dog': set score.blank=0"),
        ("cat,dog,p_cat,p_dog\n1,2,0.5,0.5\n", {}, "has '2' in the label 'dog'"),
        ("cat,dog,p_cat,p_cow\n1,0,0.5,0.5\n", {}, "no predictions for 'dog'"),
        ("cat,dog,p_cat,p_dog,q_cat,q_dog\n1,0,0.5,0.5,0.1,0.1\n", {}, "several sets of columns"),
        ("cat,dog,p_dog,p_cow\n1,0,0.5,0.5\n", {"columns": "p_*"}, "'p_cow' in the place of the label 'dog'"),
        (
            "cat,dog,p_cat,p_dog\n1,0,0.5,0.5\n1,0,0.5,1.5\n",
            {},
            "row 3 of f.csv has 1.5, which cannot be",
        ),
        ("cat,dog,p_cat,p_dog\n1,0,0.5,0.5\n", {"positive": "0"}, "score.positive is for one label"),
    ],
)
def test_nothing_is_guessed(content, settings, message):
    with pytest.raises(UserError, match=message):
        read(content, **BOTH | settings)


def test_blank_and_uncertain_cells_mean_what_the_user_says():
    for uncertain, blank, expected in [("skip", 0, [[1, -1, 0], [0, 1, 0]]), (1, "skip", [[1, 1, 0], [-1, 1, 0]])]:
        labels = read(CHEXPERT, **BOTH, uncertain=uncertain, blank=blank)
        assert [label.labels.tolist() for label in labels.by_name.values()] == expected
        assert "Left out: 1 of their 6 cells" in labels.reading


@pytest.mark.parametrize("headers", ["cat,dog", "label_cat,label_dog"])
def test_a_file_of_several_labels_names_the_setting(refusal, headers):
    Path("f.csv").write_text(csv((headers, LABELS), ("prob_cat,prob_dog", PROBS)))
    assert f"score.label=[{headers}]" in refusal("task=score", "file=f.csv")


def test_the_metrics_are_scikit_learns(calib):
    table = simulated(600)
    table.loc[::5, "dent"] = -1
    table.assign(never=0, prob_never=0.01).to_csv("f.csv", index=False)
    calib(*SCORE, "score.label=[crack,dent,rust,never]", "score.uncertain=skip", figures="built")
    results = Results("run")
    rows = results.table.set_index("label")
    assert rows.index.tolist() == [*NAMES, "never", "mean"] and rows.n.tolist() == [600, 480, 600, 600, 600]
    oracles = {
        "auroc": roc_auc_score,
        "average_precision": average_precision_score,
        "sensitivity": lambda truth, probs: recall_score(truth, probs > 0.5),
        "specificity": lambda truth, probs: recall_score(1 - truth, probs <= 0.5),
        "precision_positive": lambda truth, probs: precision_score(truth, probs > 0.5),
    }
    for metric, oracle in oracles.items():
        expected = [oracle(table[name][table[name] >= 0], table[f"prob_{name}"][table[name] >= 0]) for name in NAMES]
        assert rows[metric][[*NAMES, "mean"]].tolist() == pytest.approx([*expected, np.mean(expected)])
        assert rows[f"{metric}_low"]["mean"] < rows[metric]["mean"] < rows[f"{metric}_high"]["mean"]
    assert np.isnan(rows.auroc["never"]) and "there is none for 'never'" in " ".join(results.verdict["sentences"])
    assert results.verdict["labels"]["never"]["reasons"] == ["no test image is positive"]
    assert "crack" in repr(results) and "mean AUROC" in results._repr_html_() and results.warnings == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        "score.calibrators=temperature decision.sensitivity=0.8 decision.prevalence={rust:0.01}",
        "score.calibrators=vector decision.costs={dent:5} decision.prevalence=0.1",
        "score.calibrators=dirichlet decision.precision=0.5",
    ],
)
def test_the_stored_rule_gives_the_reported_answers(calib, settings):
    table = simulated()
    table.to_csv("f.csv", index=False)
    calib(*SCORE, "score.calibration=0.6", "report.resamples=0", *settings.split())
    divisions = set()
    for name, records in records_by_label(RunFolder(Path("run")).records).items():
        entry = summary()["labels"][name]
        predictor = next(info for info in records.predictors() if info.name == entry["predictor"])
        test, *others = (records.load(predictor, split).ids for split in (CLEAN, VALIDATION, HOLDOUT))
        divisions.add(tuple(map(tuple, (test, *others))))
        assert predictor.calibrator and not set(test // 3) & set(np.concatenate(others) // 3)
        rule, p, truth = entry["rule"], table[f"prob_{name}"][test], table[name][test]
        log_odds = as_the_manual_says(rule, p)
        is_flagged = log_odds >= rule["log_odds_cut"]
        assert expit(rule["log_odds_cut"]) == pytest.approx(entry["decision"]["cut"])
        assert is_flagged[truth == 1].mean() == pytest.approx(entry["decision"]["sensitivity"])
        assert (~is_flagged[truth == 0]).mean() == pytest.approx(entry["decision"]["specificity"])
        if "prevalence" not in settings:
            assert expit(log_odds) == pytest.approx(np.exp(records.load(predictor, CLEAN).log_probs[:, 1]))
    assert len(divisions) == 1


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["specificity=0.4", "sensitivity=0.9", "precision=0.5", "sensitivity=null"])
def test_the_stored_rule_holds_for_ties_zeros_and_ones(calib, setting):
    table = simulated().round(1)
    table.to_csv("f.csv", index=False)
    calib(*SCORE, "score.calibration=0.6", "report.resamples=0", f"decision.{setting}")
    assert "crack: no calibrator is fitted, since its NLL is infinite" in Results("run").warnings
    for name, records in records_by_label(RunFolder(Path("run")).records).items():
        entry = summary()["labels"][name]
        test = table.iloc[records.load(records.predictors()[0], CLEAN).ids]
        is_flagged = as_the_manual_says(entry["rule"], test[f"prob_{name}"]) >= entry["rule"]["log_odds_cut"]
        assert (~is_flagged[test[name] == 0]).mean() == pytest.approx(entry["decision"]["specificity"])


@pytest.mark.slow
def test_the_advice_is_the_worst_labels_and_a_report_takes_other_decisions(calib, refusal):
    table = simulated()
    table.to_csv("f.csv", index=False)
    calib(*SCORE, "score.calibration=0.6", "decision.sensitivity=0.8")
    assert summary()["advice"] == "ship"
    assert (
        "not for all at once. To be 95% sure of all 3, set abstention.confidence=0.98334"
        in Path("run/report.html").read_text()
    )
    first = Path("run/results.csv").read_text()
    calib("task=report", "runs=run", "report.resamples=50")
    assert Path("run/results.csv").read_text() == first

    calib("task=report", "runs=run", "report.resamples=0", "decision.sensitivity=0.96")  # It takes 74 positives.
    assert [label["advice"] for label in summary()["labels"].values()] == ["ship", "ship", "not_yet"]
    assert summary()["advice"] == "not_yet" and summary()["labels"]["rust"]["decision"]["basis"] == "none"
    calib("task=report", "runs=run", "report.resamples=0", "decision.sensitivity=null", "decision.costs={Dent:9}")
    assert [label["decision"]["cut"] for label in summary()["labels"].values()] == [0.5, 0.1, 0.5]
    assert "the labels are 'crack'" in refusal("task=report", "runs=run", "decision.costs={hole:2}")
    assert "is for one label" in refusal("task=report", "runs=run", "abstention.risk=0.1")

    table.assign(prob_rust=1 - table.prob_rust).to_csv("f.csv", index=False)
    assert "other data" in refusal(*SCORE)
    calib(*SCORE, "score.calibration=0.6", "decision.sensitivity=0.8", "score.calibrators=[]", "out=reversed")
    verdict = Results("reversed").verdict
    assert verdict["advice"] == "do_not_ship" and verdict["labels"]["crack"]["advice"] == "ship"


def test_what_cannot_be_done_is_refused_before_anything_is_written(refusal):
    simulated(90).assign(rust=0, blank=None, prob_blank=0.5).to_csv("f.csv", index=False)
    assert "cannot move 'rust'" in refusal(*SCORE, "decision.prevalence=0.1")
    assert "only 0 rows have a 0 or 1 for 'blank'" in refusal(*SCORE, "score.label=[dent,blank]", "score.blank=skip")
    assert "positive class is 1" in refusal(*SCORE, "decision.positive=dent")
    assert "has 2 values" in refusal(*SCORE, "decision.costs=[1,2]")
    assert "labels' average" in refusal(*SCORE, "score.classes=[a,b,mean]")
    assert "is for one label" in refusal(*SCORE, "score.calibration=0.5", "abstention.risk=0.1")
    assert "in a list" in refusal(*SCORE, "score.label=dent", "score.blank=0")
    assert not Path("run").exists()


def test_names_stay_text(calib):
    simulated(90).rename(columns=lambda header: header.replace("dent", "=<b>$x$/..")).to_csv("f.csv", index=False)
    calib(*SCORE, 'score.label=[crack,"=<b>$x$/.."]', "report.resamples=0")
    assert "<b>" not in Path("run/report.html").read_text() and "\n'=<b>" in Path("run/results.csv").read_text()


@pytest.mark.slow
def test_the_means_interval_covers_where_labels_and_rows_are_correlated():
    """Four labels are nearly copies, and so are a group's five rows. Their true AUROC is Φ(1 / √2)."""
    generator = np.random.default_rng(0)
    groups = np.arange(400) // 5
    covered = {"by group": 0, "by row": 0}
    for _ in range(100):
        truth = (generator.random(80) < 0.4)[groups]
        scores = truth + 0.96 * generator.normal(size=80)[groups] + 0.28 * generator.normal(size=(4, 400))
        for key, units in {"by group": groups, "by row": None}.items():
            labels = [
                ScreenedLabel(
                    row, truth.astype(int), row > 0.5, None, summarise_screening(row, truth, row > 0.5, None, 60, units)
                )
                for row in scores
            ]
            mean = summarise_macro_average(labels, 200, units)
            covered[key] += mean["auroc_low"] <= 0.76025 <= mean["auroc_high"]
    assert covered["by group"] >= 90 and covered["by row"] < 80, covered
