"""A comparison's baselines, curves and tables for print."""

import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from test_comparison import fog, page, rows, write_run

from calib_lightning.report import Cell, Table
from calib_lightning.report.boxes import severity_boxes
from calib_lightning.report.table_formats import as_latex, as_latex_document
from calib_lightning.report.tables import numbers_table
from calib_lightning.runs import CLEAN, Condition, RunFolder

SNOW = [replace(condition, shift="snow") for condition in fog(1, 3)]
ATTACKS = [Condition(attack=name, epsilon=0.1, threat="white_box", steps=5) for name in ("fgsm", "pgd")]


def limit(path, conditions, count):
    """Cuts a run's records of these conditions down to their first images."""
    records = RunFolder(path).records
    for predictor in records.predictors():
        for record in (records.load(predictor, condition) for condition in conditions):
            arrays = {name: getattr(record, name)[:count] for name in ("ids", "labels", "log_probs")}
            records.save(predictor, replace(record, inputs=f"first {count}", **arrays))


def markdown(folder, name):
    return (folder / f"tables/{name}.md").read_text(encoding="utf-8").splitlines()[2:]


@pytest.fixture
def drawn(monkeypatch):
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    return figures


def test_a_calibrated_predictor_is_compared_with_the_calibrated_baseline(calib, tmp_path):
    names = dict.fromkeys(["sgd", "sgd+isotonic", "swag", "swag+isotonic", "swag+vector"], 0.5)
    write_run(tmp_path / "a", 0, names, recipe={"model.kind": "timm", "model.name": "a"})
    write_run(tmp_path / "b", 0, names, recipe={"model.kind": "transformers", "model.name": "b"})
    calib("task=report", "runs=.", "report.resamples=0")
    baselines = rows(tmp_path).baseline.dropna()
    assert {name.replace("model.name=", ""): other.replace("model.name=", "") for name, other in baselines.items()} == {
        "sgd+isotonic (a)": "sgd (a)",
        "swag (a)": "sgd (a)",
        "swag+isotonic (a)": "sgd+isotonic (a)",
        "swag+vector (a)": "sgd (a)",
        "sgd (b)": "sgd (a)",
        "sgd+isotonic (b)": "sgd+isotonic (a)",
        "swag (b)": "sgd (b)",
        "swag+isotonic (b)": "sgd+isotonic (b)",
        "swag+vector (b)": "sgd (b)",
    }


@pytest.mark.slow
def test_a_curve_has_one_set_of_seeds_images_and_corruptions_and_a_band(calib, tmp_path, drawn):
    write_run(tmp_path / "0", 0, {"sgd": 0.4}, [CLEAN, *fog(1, 3, 5), SNOW[0]])
    write_run(tmp_path / "1", 1, {"sgd": 0.1})
    limit(tmp_path / "0", [*fog(1, 3), SNOW[0]], 50)
    calib("task=report", "runs=.", "report.resamples=400", "report.formats=png", figures=True)
    (axes, *_) = drawn[0].axes
    assert axes.lines[0].get_xydata().tolist() == [[0, 0.8], [1, 0.8], [3, 0.8]]
    band = axes.collections[0].get_paths()[0].vertices[:, 1]
    assert np.ptp(band) / 2 == pytest.approx(1.96 * np.sqrt(0.8 * 0.2 / 50), rel=0.15)
    assert "leave out 1 conditions" in page(tmp_path) and "each severity: fog." in page(tmp_path)


@pytest.mark.slow
def test_boxes_hold_the_methods_of_several_runs(calib, tmp_path, drawn):
    names = ["sgd", "swa", "swag_diag", "swag", "swagbm"]
    for name in names:
        write_run(tmp_path / name, 0, {name: 0.5}, [CLEAN, *fog(1, 3), *SNOW])
    calib("task=report", "runs=.", "report.resamples=0", "report.metrics=nll", "report.formats=png", figures=True)
    assert [text.get_text() for text in drawn[-1].legends[0].texts] == names
    assert len(drawn[-1].axes[0].patches) == 2 * len(names)


def test_a_script_draws_boxes_of_its_own_numbers_with_seeds_averaged():
    values = pd.DataFrame({"predictor": "SWAG", "shift": list("aabbcc"), "severity": 1, "f1": [0, 2, 2, 2, 2, 4]})
    (axes,) = severity_boxes(values, metrics=["f1"]).axes
    assert set(axes.patches[0].get_path().vertices[:, 1]) == {1.5, 2.5} and axes.get_ylabel() == "f1"


def test_tables_have_the_chosen_rows_and_columns_and_the_best_in_bold_with_its_ties(calib, tmp_path):
    for seed in range(3):
        accuracies = {"sgd": 0.5, "swa": 0.1, "swag": 0.89, "swagbm": 0.9}
        write_run(tmp_path / str(seed), seed, accuracies, [CLEAN, *fog(1, 3), *SNOW, *ATTACKS])
    layout = "{rows:corruption,columns:[predictor,metric],metrics:[accuracy,nll],severities:3,caption:'Hard, 5%'}"
    chosen = ["report.predictors=[swagbm,swag,sgd]", "report.percent=true", f"+report.tables.main={layout}"]
    calib("task=report", "runs=.", "report.resamples=200", *chosen)
    cells = "| **90.00** ± 0.00 | **89.00** ± 0.00 | 50.00 ± 0.00 |"
    header, _, *body = markdown(tmp_path, "corrupted_generated_cifar_constants_accuracy_by_corruption")
    assert header == "| Corruption | swagbm | swag | sgd |"
    assert body == [f"| {name} {cells}" for name in ("snow", "fog", "Mean")]
    assert markdown(tmp_path, "attacks")[2:] == [f"| {name}, white-box, 0.1 {cells}" for name in ("FGSM", "PGD-5")]
    latex = (tmp_path / "tables/table_main.tex").read_text()
    assert r"\caption{Hard, 5\%." in latex and r"\label{tab:table_main}" in latex
    assert r"\multicolumn{2}{c}{swagbm}" in latex and r"Corruption & Accuracy (\%) & NLL & Acc" in latex
    assert "<b>89.00</b>" in page(tmp_path)


def test_holms_correction_takes_a_weak_star_away(calib, tmp_path):
    for seed in range(2):
        write_run(tmp_path / str(seed), seed, {"sgd": 0.5, "swa": 0.5, "swag": 0.55, "swagbm": 0.9})
    for correction, stars in {"none": [False, True, True], "holm": [False, False, True]}.items():
        calib("task=report", "runs=.", f"report.correction={correction}", "report.metrics=[accuracy,nll]")
        assert ["*" in line for line in markdown(tmp_path, "clean_differences")[2:]] == stars
        assert (rows(tmp_path).nll_difference_p.dropna() < 0.05).tolist() == stars


@pytest.mark.parametrize(
    ("setting", "remedy"),
    [
        ("+report.tables.t={rows:corruption,columns:metric}", "put predictor in"),
        ("+report.tables.t={rows:corruption,columns:predictor}", "put metric in"),
        ("+report.tables.t={rows:attack,columns:[predictor,metric]}", "needs budget"),
        ("+report.tables.t={rows:severity,columns:predictor,metrics:brier}", "add that to report.metrics"),
        ("report.predictors=[swag]", "is not one of: sgd"),
    ],
)
def test_a_table_that_cannot_be_made_is_refused(refusal, tmp_path, setting, remedy):
    write_run(tmp_path / "0", 0, {"sgd": 0.5})
    assert remedy in refusal("task=report", "runs=.", setting)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="it needs TeX")
def test_the_latex_compiles_and_fits_the_page(tmp_path):
    wide = pd.DataFrame(-np.eye(2, 24), columns=pd.MultiIndex.from_product([list("abcdef"), list("wxyz")]))
    names = {name: [Cell(name, is_name=True)] for name in ["[a]_#&$%{}\\~^<|", "*ρ∞ 日本", "long_name_" * 12]}
    tables = [numbers_table(wide, "L∞", "95%", "a b#", best="lowest"), Table("", "", ["", "[x] " * 9], names)]
    assert as_latex(tables[0]).count(r"\textbf{$-$1.0000}") == 2
    (tmp_path / "all.tex").write_text(as_latex_document(tables * 30))
    done = subprocess.run(["pdflatex", "-halt-on-error", "all.tex"], cwd=tmp_path, capture_output=True, check=True)
    assert b"Overfull" not in done.stdout
