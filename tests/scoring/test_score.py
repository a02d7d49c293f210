"""`task=score`: files as people have them, and what cannot be read without guessing."""

import io
import json
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import yaml
from helpers import CONF, metadata, results
from scipy.special import softmax
from sklearn.metrics import log_loss

from calib_lightning.base import limits
from calib_lightning.scoring import ScoreSettings, read_predictions

DEFAULTS = yaml.safe_load((CONF / "config.yaml").read_text())["score"]
PROBS, LABELS = [[0.7, 0.2, 0.1], [0.25, 0.5, 0.25], [0.1, 0.1, 0.8], [0.3, 0.6, 0.1]], [0, 1, 2, 0]
CLEAN = "label,p_0,p_1,p_2\n0,0.7,0.2,0.1\n1,0.25,0.5,0.25\n2,0.1,0.1,0.8\n0,0.3,0.6,0.1\n"
NAMED = "truth,ant,bée,cow\nant,0.7,0.2,0.1\nbée,0.25,0.5,0.25\ncow,0.1,0.1,0.8\nant,0.3,0.6,0.1\n"
TABLE = pd.read_csv(io.StringIO(CLEAN))
UNLABELLED = TABLE.drop(columns="label")


@pytest.fixture
def read(tmp_path):
    def read(content, labels=None, **settings):
        def written(name, content):
            if content is None or hasattr(content, "exists"):
                return content
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
            return tmp_path / name

        return read_predictions(
            written("f.csv", content), written("y.csv", labels), ScoreSettings(**DEFAULTS | settings)
        )

    return read


def assert_clean(found):
    np.testing.assert_allclose(np.exp(found.log_probs), PROBS, atol=1e-7)
    assert found.labels.tolist() == LABELS


SAME = {
    "clean": CLEAN,
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": TABLE.to_csv(index=False, decimal=","),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces after commas": CLEAN.replace(",", ", "),
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "UTF-16": NAMED.encode("utf-16"),
    "Windows' own encoding": NAMED.encode("cp1252"),
    "real minus signs": np.log(UNLABELLED).assign(label=LABELS).to_csv().replace("-", "−"),
    "other headers": CLEAN.replace("label,p_0,p_1,p_2", " True Label ,Prob 0,Prob 1,PROB 2"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,,\n  \n"),
    "a title": "Run 7, seed 1, ResNet, May, final\nRows:,4,,\n\n" + CLEAN,
    "Excel's hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "trailing delimiters": CLEAN.replace("\n", ",\n"),
    "an index": TABLE.to_csv(),
    "an index saved twice": TABLE.reset_index(names="Unnamed: 0").to_csv(),
    "labels as floats": TABLE.astype(float).to_csv(index=False),
    "other columns": TABLE.assign(epoch=3, path=list("abcd"), pred=[0, 1, 2, 1], confidence=0.5).to_csv(),
    "numbered columns": TABLE.rename(columns=lambda name: name.removeprefix("p_")).to_csv(),
    "classes from 1": TABLE.assign(label=TABLE.label + 1).set_axis(["y", "p1", "p2", "p3"], axis=1).to_csv(),
    "names": NAMED,
    "names in another case": NAMED.replace("truth,ant,bée,cow", "TRUTH,ANT,BÉE,COW"),
    "names for numbered labels": CLEAN.replace("p_0,p_1,p_2", "P(pear),P(plane),P(pig)"),
    "percent": (100 * UNLABELLED).assign(label=LABELS).to_csv(),
    "percent signs": UNLABELLED.map("{:.0%}".format).assign(label=LABELS).to_csv(),
    "log-probabilities": np.log(UNLABELLED).assign(label=LABELS).to_csv(),
    "logits": (np.log(UNLABELLED) + 100)
    .add_prefix("logit_")
    .rename(columns=lambda n: n.replace("p_", ""))
    .assign(y=LABELS)
    .to_csv(),
}


@pytest.mark.parametrize("variant", SAME)
def test_the_same_table_saved_another_way(read, variant):
    assert_clean(read(SAME[variant]))


def test_columns_in_another_order_keep_their_classes(read):
    found = read(TABLE[["p_2", "label", "p_0", "p_1"]].to_csv())
    assert [found.classes[label] for label in found.labels] == ["0", "1", "2", "0"]
    np.testing.assert_allclose(np.exp(found.log_probs[range(4), found.labels]), [0.7, 0.5, 0.8, 0.3])


def test_binary_formats(read, tmp_path):
    TABLE.set_axis([5, 3, 9, 1]).to_parquet(tmp_path / "a.parquet")
    pd.DataFrame({"logits": list(np.log(PROBS)), "target": LABELS}).to_parquet(tmp_path / "lists.parquet")
    np.savez(tmp_path / "a.npz", probs=np.float32(PROBS), labels=LABELS, names=["a", "b", "c"], epoch=3)
    for name in ("a.parquet", "lists.parquet", "a.npz"):
        assert_clean(read(tmp_path / name))
    np.save(tmp_path / "p.npy", PROBS)
    np.save(tmp_path / "y.npy", LABELS)
    np.savetxt(tmp_path / "p.txt", PROBS)
    for file in ("p.npy", "p.txt"):
        for labels in (tmp_path / "y.npy", "0\n1\n2\n0\n", "Answer\n0\n1\n2\n0\n"):
            assert_clean(read(tmp_path / file, labels))
    assert_clean(read(tmp_path / "p.npy", "a b\nc\nd\na b\n", classes=["a b", "c", "d"]))

    np.save(tmp_path / "objects.npy", np.array([{}], object))
    (tmp_path / "cut.npz").write_bytes((tmp_path / "a.npz").read_bytes()[:300])
    (tmp_path / "cut.parquet").write_bytes((tmp_path / "a.parquet").read_bytes()[:300])
    for name in ("objects.npy", "cut.npz", "cut.parquet"):
        with pytest.raises(ValueError, match=f"cannot read .*{name}"):
            read(tmp_path / name)


def test_two_files_are_joined_by_id(read):
    predictions = UNLABELLED.assign(ID=[10, 11, 12, 13]).to_csv()
    assert_clean(read(predictions, "id,label\n12,2\n13,0\n10,0\n11,1\n"))
    assert_clean(read(UNLABELLED.to_csv(), TABLE[["label"]][::-1].to_csv()))
    for labels, message in {
        "id,label\n12,2\n14,0\n10,0\n11,1\n": "ids do not match: row 5 of .*f.csv has '13'",
        "id,label\n12,2\n13,0\n10,0\n11,1\n14,0\n": "ids do not match: row 6 of .*y.csv has '14'",
        "id,label\n12,2\n12,0\n10,0\n11,1\n": "row 3 of .*y.csv repeats the id '12'",
        "id,label\n12,2\n13,7\n10,0\n11,1\n": "row 3 of .*y.csv has the label '7'",
        "label\n0\n1\n2\n": "has 4 rows and .* 3",
    }.items():
        with pytest.raises(ValueError, match=message):
            read(predictions, labels)


@pytest.mark.parametrize(
    ("content", "settings"),
    [
        ("label,prob\n1,0.9\n0,0.2\n", {}),
        ("y_true;y_score\nTrue;0,9\nFalse;0,2\n", {}),
        ("label,pred,probability\n1,1,0.9\n-1,-1,0.2\n", {}),
        ("label,prob_sick\nsick,0.9\nwell,0.2\n", {}),
        ("label,p_0\n0,0.9\n1,0.2\n", {}),
        (f"label,logit\n1,{np.log(9)}\n0,{-np.log(4)}\n", {}),
        ("diagnosis,risk\n2,90\n1,20\n", {"label": "diagnosis", "columns": "risk", "positive": 2, "values": "percent"}),
    ],
)
def test_one_column_for_the_positive_class(read, content, settings):
    found = read(content, **settings)
    np.testing.assert_allclose(np.exp(found.log_probs[[0, 1], found.labels]), [0.9, 0.8])


TOP = "true_label,pred_label,confidence\ncat,cat,0.96\ndog,cat,1.0\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("0.5", "NaN"), "row 3 of .* no number in column 'p_1'"),
        ("Title\n\n" + CLEAN.replace("0.5", ""), "row 5 of .* column 'p_1': it is empty"),
        (CLEAN.replace("0.5", "inf"), "row 3 of .* no number"),
        (CLEAN.replace("\n2,", "\n,"), "row 4 of .* no value in column 'label'"),
        (CLEAN.replace("\n2,", "\n3,"), "row 4 of .* has the label '3'"),
        (CLEAN.replace("\n2,", "\n-1,"), "row 4 of .* has the label '-1'"),
        (CLEAN.replace("\n2,", "\n1.5,"), "row 4 of .* has the label '1.5'"),
        (CLEAN.replace("0.5", "5"), "row 3 of .* cannot be probabilities"),
        (NAMED.replace("0.5", "-5"), "row 3 of .* cannot be probabilities"),
        (CLEAN.replace("0.5", "0,5"), "row 3 of .* more cells"),
        (CLEAN[:-5], "row 5 of .* column 'p_2': it is empty"),
        (CLEAN + "Mean,0.3,0.3,0.4\n", "row 6 of .* has the label 'Mean'"),
        (CLEAN.replace("p_2", "p_1"), "more than one column named 'p_1'"),
        (CLEAN.replace("p_", "logit_"), "named as logits, but .*score.values"),
        ("label,score_0,score_1\n0,0.2,0.3\n1,0.9,0.8\n", "may or may not be logits.*score.values"),
        ("label,prob\n1,0.9\n2,0.2\n", "score.positive"),
        ("label,prob\n1,0.9\n0,0.2\n0,0.2\n1,0.1\n7,0.5\n", "row 6 of .* has the label '7'"),
        ("label,confidence\n1,0.9\n0,0.2\n", "cannot tell .*score.columns"),
        (NAMED.replace("ant,bée,cow", "p0,p1,p2"), "row 2 of .* has the label 'ant'.*score.classes"),
        (UNLABELLED.to_csv(), "no true labels .*labels="),
        (TOP.replace("1.0", "1.2") + "cat,cat,0.5\n", "row 3 of .* has 1.2"),
        (TOP.replace(",cat,", ",0,"), "write both in the same way"),
        (TOP + "Cat,cat,0.5\n", "row 4 of .* 'Cat', which is spelt in another case"),
        ("label,p_0,p_1\n", "no rows"),
        ("", "no rows"),
    ],
)
def test_faults_are_named(read, content, message):
    with pytest.raises(ValueError, match=message):
        read(content)


def test_declared_logits_are_logits_whatever_their_range(read):
    found = read("label,score_0,score_1\n1,0.2,0.8\n", values="logits")
    assert np.exp(found.log_probs[0, 1]) == pytest.approx(0.6457, abs=1e-4)


def test_limits(read, monkeypatch, tmp_path):
    monkeypatch.setattr(limits, "ROWS", 3)
    np.save(tmp_path / "p.npy", PROBS)
    TABLE.to_parquet(tmp_path / "p.parquet")
    for content in (CLEAN, tmp_path / "p.npy", tmp_path / "p.parquet"):
        with pytest.raises(ValueError, match="the limits are 3 rows"):
            read(content)


def test_answers_alone_give_the_metrics_that_they_can_with_no_torch(tmp_path):
    (tmp_path / "<b>$1 é.csv").write_text(TOP + "dog,dog,0.8\ndog,cat,0.81\n")
    code = "import sys, calib_lightning.__main__ as m; m.main(); assert 'torch' not in sys.modules"
    subprocess.run(
        [sys.executable, "-c", code, "task=score", "file=<b>$1 é.csv", "out=scored"],
        env=os.environ | {"PYTHONIOENCODING": "ascii"},
        check=True,
    )
    (row,) = results(tmp_path / "scored").itertuples()
    assert (row.accuracy, row.ece, row.mce) == pytest.approx((0.5, (0.96 + 0.2 + 0.81) / 4, 0.81))  # 0.8 ends a bin.
    assert np.isnan([row.nll, row.brier, row.ece_classwise]).all()
    assert "&lt;b&gt;$1 é.csv" in (tmp_path / "scored/report.html").read_text()


def overconfident(rows):
    generator = np.random.default_rng(0)
    logits = 3 * generator.normal(size=(rows, 4))
    return 2 * logits, (logits + generator.gumbel(size=logits.shape)).argmax(1)


def test_a_calibrator_and_a_threshold_come_from_rows_that_are_not_scored(calib, refusal, tmp_path):
    logits, labels = overconfident(6000)
    np.savez("a.npz", logits=logits, labels=labels)
    command = ["task=score", "file=a.npz", "out=run", "report.resamples=20"]
    calib(*command, "score.calibration=0.5", "score.calibrators=[temperature,vector]", "abstention.risk=0.1")
    table, promised = results(tmp_path / "run"), pd.read_csv("run/abstention.csv")
    assert table.n.tolist() == [3000] * 3 and table.ece[0] > 0.08 > 0.03 > table.ece[1:].max()
    temperature = json.loads((tmp_path / "run/records/calibrators.json").read_text())["calibrators"][
        "model+temperature"
    ]
    assert temperature["temperature"] == pytest.approx(metadata(tmp_path / "run")["model+temperature"]["temperature"])
    assert temperature["temperature"] == pytest.approx(2, rel=0.1)
    assert (promised.risk < 0.1).all() and (promised.coverage > 0.5).all() and (promised.set_coverage > 0.89).all()

    calib(*command)
    (row,) = results(tmp_path / "run").itertuples()
    assert (row.n, row.nll) == (6000, pytest.approx(log_loss(labels, softmax(logits, 1))))
    calib("task=report", "runs=run", "report.resamples=0")

    np.savez("a.npz", logits=logits, labels=labels[::-1])
    assert "holds results for other data" in refusal(*command)
    assert "has no model" in refusal("task=evaluate", "run=run")
    assert "score.calibration" in refusal(*command, "abstention.risk=0.1")
    assert "task=score does not read data.root" in refusal(*command, "data.root=x")
    assert "task=score needs file=" in refusal("task=score")


def test_a_true_class_rounded_to_zero_is_named_and_the_rest_is_scored(calib, tmp_path, capsys):
    logits, labels = overconfident(400)
    probs = softmax(logits, 1)
    pd.DataFrame(probs.round(3)).assign(label=labels).to_csv("a.csv", index=False)
    calib("task=score", "file=a.csv", "out=run", "score.calibration=0")
    first = np.argmax(probs[range(400), labels] < 0.0005)
    assert f"a probability of 0, such as row {first + 2} of" in capsys.readouterr().err
    (row,) = results(tmp_path / "run").itertuples()
    assert np.isnan(row.nll) and row.brier == pytest.approx(((probs - np.eye(4)[labels]) ** 2).sum(1).mean(), abs=1e-4)
