"""`dry_run`. Its counts are tested here, and its times are measured by experiments/benchmarks/dry_run.py."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
import spies
import torch
from helpers import SWAGBM, TINY, TRAINING, checkpoint, results, write_table
from on_a_device import CNN, METHODS, SMALL, TESTED, tiny_dinov2

from calib_lightning.runs import RunFolder
from calib_lightning.studies import steps
from calib_lightning.studies.dry_run import announce


def stages_in(printed):
    return re.findall(r"^  (\w+(?: \w+)?)  +[\d.,]+ (?:seconds|minutes|hours|days|weeks) ", printed, re.MULTILINE)


def a_pass_takes(monkeypatch, seconds):
    monkeypatch.setattr(announce, "time_untrained_pass", lambda job, enough=0: seconds)


@pytest.mark.slow
def test_it_names_the_stages_of_the_study_and_writes_nothing(calib, tmp_path, capsys):
    study = [*SWAGBM, *TESTED, "ood=folder", "ood.folder.root=site/outliers", "+test_sets.site=site/labels.csv"]
    study += ["method.batch_size=[2,4]", "method.scale=auto", "scheduler.warmup=1", "out=runs/one"]
    write_table(tmp_path / "site", 30, classes=["0", "1", "2"])
    shutil.copytree("site/images", "site/outliers/any")
    before = set(tmp_path.rglob("*"))
    calib(*study, "dry_run=true", "logger=wandb")
    stages = stages_in(capsys.readouterr().out)
    assert set(tmp_path.rglob("*")) == before
    calib(*study)
    assert set(stages) == {*pd.read_csv("runs/one/timings.csv")["stage"], "bundles", "report", "in all"}
    assert len(stages) == 13


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_every_method_has_one(calib, capsys, method):
    calib(*CNN, *TESTED, f"method={method}", *METHODS[method], "dry_run=true")
    assert {"fit", "bundles", "corruptions", "attacks", "report"} < set(stages_in(capsys.readouterr().out))


def test_other_tasks(calib, refusal, capsys):
    calib(*SWAGBM, "task=train", "dry_run=true")
    assert stages_in(capsys.readouterr().out) == ["train trunk", "train baseline", "train collection", "in all"]
    calib(*SWAGBM, "task=train", "method.predictors=sgd", "out=run")
    calib(*SWAGBM, "task=train", "dry_run=true", "out=run")
    assert stages_in(capsys.readouterr().out) == ["train collection", "in all"]
    calib("task=evaluate", "run=run", "dry_run=true")
    assert stages_in(capsys.readouterr().out)[0] == "fit" and not Path("run/results.csv").exists()
    model = "model=custom", "model._target_=own_parts.fixed_model", "model.mean=[0]", "model.std=[1]"
    calib("task=evaluate", *model, *TESTED, "dry_run=true")
    assert "attacks" in stages_in(capsys.readouterr().out)
    assert "task=report has no dry run" in refusal("task=report", "runs=run", "dry_run=true")


@pytest.mark.slow
def test_on_two_ranks(tmp_path):
    command = [sys.executable, "-m", "calib_lightning", *SWAGBM, *TESTED, "trainer.devices=2", "report.figures=false"]
    printed = subprocess.run([*command, "dry_run=true"], capture_output=True, text=True, check=True).stdout
    assert stages_in(printed).count("attacks") == 1
    assert {path.name for path in tmp_path.iterdir()} <= {"cache"}


STUDIES = {
    "swagbm": [*SWAGBM, *TESTED, "method.batch_size=[2,4]", "tta=flip"],
    "ensemble": [*TINY, *TESTED, "method=ensemble", "method.members=3", "method.calibrators=[temperature,vector]"],
    "mc_dropout": [*TINY, *TESTED, "method=mc_dropout", "method.members=3"],
    "probe": [*SMALL, *TESTED, "data=csv", "data.root=labels.csv", "model.finetune=head", "method=sgd"],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", STUDIES)
def test_the_counted_passes_are_those_that_the_study_makes(calib, tmp_path, monkeypatch, name):
    settings, counted = STUDIES[name], {}
    if name == "probe":
        write_table(tmp_path, 150)
        settings = [*settings, *tiny_dinov2(tmp_path / "dinov2")]

    def count(request, job, plan):
        study = announce.Study(request, job, plan)
        counted["corruptions"] = sum(study.passes_on(each) for each in plan.eval_sets if each.change)
        counted["attacks"] = (study.attack_steps() + 2 * study.attacked_images()) * sum(study.members())
        if name == "probe":
            counted["features"] = study.feature_passes()
            return
        counted["clean"] = sum(study.passes_on(each) for each in plan.eval_sets if not each.change)
        counted.update(fit=study.fitting_passes(), reference=study.reference_passes())
        images = job.batches_per_epoch * job.data.batch_size + len(job.splits.validation)
        counted.update({f"train {stage}": epochs * images for stage, epochs in study.epochs_left().items()})

    monkeypatch.setattr(steps, "dry_run_if_long", count)
    calib(*settings, "out=run")
    made = {stage: work["images"] for stage, work in RunFolder(tmp_path / "run").records.read("timings").items()}
    assert counted == pytest.approx({stage: made[stage] for stage in counted}, rel=0.25)


@pytest.mark.slow
def test_a_long_study_makes_one_first_which_changes_nothing(calib, tmp_path, monkeypatch, capsys):
    study = [*SWAGBM, *TESTED, "training.mixup_alpha=1", *spies.witness(tmp_path / "notes")]
    calib(*study, "out=quick")
    assert "Dry run" not in capsys.readouterr().err
    a_pass_takes(monkeypatch, 2)
    calib(*study, "out=long")
    printed = capsys.readouterr()
    assert re.search(r"roughly \d\.\d hours.*Dry run.*Going on as typed", printed.err, re.DOTALL)
    assert (
        printed.out.index("Every stage works") < printed.out.index("We recommend") == printed.out.rindex("We recommend")
    )
    assert results(tmp_path / "long").equals(results(tmp_path / "quick"))
    torch.testing.assert_close(*(checkpoint(tmp_path / name, "collection")["state_dict"] for name in ("long", "quick")))
    assert len(spies.notes(tmp_path / "notes")) == 6  # The user's callback saw the three stages of each study alone.
    assert not list(tmp_path.rglob(".dry-run*"))
    for again in (["out=long"], ["out=other", "dry_run=false", "task=train"]):
        calib(*study, *again)
        assert "Dry run" not in capsys.readouterr().err


def test_a_probe_is_not_taken_for_a_long_study_once_its_features_are_cached(calib, tmp_path, monkeypatch, capsys):
    write_table(tmp_path, 90)
    probe = [*SMALL, "data=csv", "data.root=labels.csv", *tiny_dinov2(tmp_path / "dinov2"), "model.finetune=head"]
    probe += ["method=sgd", "task=train"]
    a_pass_takes(monkeypatch, 600)
    calib(*probe, "out=first")
    assert "Dry run" in capsys.readouterr().err
    calib(*probe, "optimizer.lr=0.1", "out=second")
    assert "Dry run" not in capsys.readouterr().err


class NoGradientForPixels(torch.nn.Sequential):
    def forward(self, pixels):
        if pixels.requires_grad and not self.training and len(pixels) == 2 and not self[1].weight.requires_grad:
            raise RuntimeError("this model cannot be attacked")
        return super().forward(pixels)


def unattackable(num_classes):
    return NoGradientForPixels(torch.nn.Flatten(), torch.nn.Linear(1024, num_classes))


def test_what_would_fail_after_training_fails_before_it(calib, tmp_path, monkeypatch):
    a_pass_takes(monkeypatch, 2)
    model = "model=custom", "model._target_=test_dry_run.unattackable"
    with pytest.raises(RuntimeError, match="cannot be attacked"):
        calib(*TRAINING, *TESTED, *model, "method=sgd", "out=run")
    assert not list(tmp_path.rglob("*.ckpt"))


def test_a_study_that_would_fill_the_disk_is_refused(refusal, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=200_000))
    assert "of disk, and 200kB is free" in refusal(*TINY, "method=ensemble", "method.members=50", "dry_run=true")


@pytest.mark.slow
def test_a_study_of_weeks_prints_a_command_that_works_and_takes_an_hour(calib, tmp_path, monkeypatch, capsys):
    a_pass_takes(monkeypatch, 0.2)
    study = [
        "model.widths=[4]",
        "data.batch_size=16",
        "trainer.max_epochs=2000",
        "corruption=fog",
        "report.resamples=0",
    ]
    calib(*study, "attack.quick_pgd.steps=2", "out=my run", "dry_run=true")
    printed = capsys.readouterr().err
    assert re.search(r"takes roughly \d\.\d weeks", printed)
    minutes, command = re.search(r"would take roughly (\d+) minutes:\n  calib (.*)", printed).groups()
    assert 30 <= int(minutes) <= 90
    calib(*shlex.split(command), "dry_run=false")
    assert results(tmp_path / "my run-short")["predictor"].nunique() == 10


def test_durations():
    said = [announce.format_duration(seconds) for seconds in (0.26, 100, 130, 3600, 9000, 200_000, 1e7)]
    assert said == ["0.3 seconds", "100 seconds", "2.2 minutes", "60 minutes", "2.5 hours", "2.3 days", "17 weeks"]
