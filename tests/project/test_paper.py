"""`make paper`: its jobs, its reading of the papers, and the whole of it at the tiny scale."""

import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from helpers import request

from experiments.paper import pautsch, published, swagbm
from experiments.paper.__main__ import main
from experiments.paper.deferral import selective_gain
from experiments.paper.evidence import Effect
from experiments.paper.scales import FULL, SMALL, TINY
from experiments.paper.sweep import Sweep
from experiments.paper.timings import worker_counts


def test_no_predictions_are_called_impossible_and_the_floor_is_tight():
    generator = np.random.default_rng(0)
    for _ in range(100):
        probabilities = generator.dirichlet(np.full(2, generator.uniform(0.05, 20)), size=5)
        assert not published.is_impossible(
            100 * (probabilities.argmax(1) == 0).mean(), -np.log(probabilities[:, 0]).mean()
        )
    assert not published.is_impossible(50, math.log(2) / 2)  # Half are certain, and half are only just wrong.
    assert published.is_impossible(50, math.log(2) / 2 - 0.01)
    assert published.is_impossible(*published.PGD["1/255"]["swag"])


@pytest.mark.parametrize(
    ("metric", "mean", "margin", "verdict"),
    [
        ("accuracy", 0.02, 0.01, "holds"),
        ("selective_accuracy", -0.02, 0.01, "fails"),
        ("nll", -0.02, 0.01, "holds"),
        ("ece", 0.02, 0.01, "fails"),
        ("nll", -0.02, 0.03, "cannot tell"),
        ("accuracy", 0, 0, "cannot tell"),
        ("nll", -0.02, math.nan, "cannot tell"),
    ],
)
def test_verdicts(metric, mean, margin, verdict):
    assert Effect("", metric, mean, margin).verdict == verdict


def test_the_gain_is_selective_minus_plain_accuracy():
    correct, deferred = np.random.default_rng(0).random((2, 50)) < 0.4
    assert selective_gain(correct, deferred, 3)[0] == pytest.approx((correct != deferred).mean() - correct.mean())


def test_every_device_is_timed():
    assert [worker_counts(count) for count in (1, 2, 6, 8)] == [[1], [1, 2], [1, 2, 4, 6], [1, 2, 4, 8]]


def test_bad_input_is_refused_before_any_job(capsys, tmp_path):
    assert main(["--scale", "full", "--out", "paper"]) == 2
    assert "IMAGENET=" in capsys.readouterr().err
    assert main(["--jobs", "vgg", "--out", "paper"]) == 2
    assert "vgg_cifar10_swagbm" in capsys.readouterr().err
    assert not (tmp_path / "paper").exists()


@pytest.mark.slow
@pytest.mark.parametrize("scale", [FULL, SMALL], ids=lambda scale: scale.name)
def test_a_jobs_file_gives_what_its_words_would(scale, calib, capsys, tmp_path):
    sweep = Sweep(scale, tmp_path, {"imagenet": tmp_path / "ein Bild, ${x}"})
    jobs = sweep.studies() | sweep.members()
    sweep.write_configs(jobs)
    for name, job in jobs.items():
        calib("--config-dir", tmp_path / "conf", f"+job={name}", "--cfg", "job", "--resolve")
        from_file = yaml.safe_load(capsys.readouterr().out)
        assert from_file["data"]["root"] == (str(sweep.roots["imagenet"]) if job.data == "imagenet" else None)
        words = [*job.words.split(), "method.calibrators=[]", "bundles=false", "data.root=x"]
        calib(*words, "--cfg", "job")
        from_file["data"]["root"] = "x"
        assert from_file | {"out": None} == yaml.safe_load(capsys.readouterr().out), name
        assert request(*words).data.name == job.data


@pytest.mark.slow
def test_the_tiny_scale_gives_every_table_and_figure():
    assert main(["--scale", "tiny", "--out", "paper", "--steps", "page"]) == 0
    assert "Left out until" in Path("paper/report.html").read_text()

    assert main(["--scale", "tiny", "--out", "paper"]) == 0
    page = Path("paper/report.html").read_text()
    titles = [*swagbm.exhibits(TINY), *pautsch.exhibits(TINY)]
    assert "Left out until" not in page and page.count("<details open>") == 1 + len(titles)
    assert len(list(Path("paper/figures").glob("*.png"))) == page.count("<figure>") == 12 + 3
    assert page.count("Shrunk:") >= page.count("<table>") - 1 + page.count("<figure>")
    assert "[0.33 †]" in page

    (results,) = Path("paper/runs/vgg_cifar10").glob("*swagbm*/results.csv")
    rows = pd.read_csv(results).query("predictor == 'swag'")
    fog = pd.read_csv("paper/tables/swagbm_table_1.csv", index_col=0).loc["fog"]
    assert fog["SWAG: NLL"] == pytest.approx(rows.query("shift == 'fog'").nll.mean(), abs=6e-4)
    assert fog["SWAG: NLL paper"] == 2.43
    pgd = pd.read_csv("paper/tables/swagbm_table_3.csv", index_col=0).loc["8/255"]
    (accuracy,) = rows.query("attack == 'pgd' and epsilon > 0.03").accuracy
    assert pgd["SWAG: Accuracy (%)"] == pytest.approx(100 * accuracy, abs=0.06)
