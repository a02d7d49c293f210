"""`task=distill`."""

import shutil
from pathlib import Path

import pytest
import torch
from helpers import SWAGBM, TINY, TRAINING, checkpoint, results, stored

from calib_lightning import load
from calib_lightning.data import to_unit
from calib_lightning.runs import RunFolder
from calib_lightning.training import Student

ENSEMBLE = [*TINY, "method=ensemble", "method.members=2", "data.shift=1", "report.resamples=0"]
PROBE = [
    *TRAINING,
    "model=timm",
    "model.name=test_vit",
    "model.pretrained=false",
    "model.image_size=32",
    "+model.depth=1",
]
TEACHERS = {
    "swagbm+temperature": [*SWAGBM, "method.predictors=swagbm"],
    "binary_evidential": [*TINY, "method=binary_evidential"],
    "batchensemble": [*TINY, "method=custom", "method._target_=examples.batch_ensemble.BatchEnsemble"],
    "sgd+flip": [*PROBE, "model.finetune=head", "method=sgd", "tta=flip"],
}


@pytest.fixture(scope="module")
def run(calib, tmp_path_factory):
    folder = tmp_path_factory.mktemp("distilled") / "run"
    calib(*ENSEMBLE, "trainer.max_epochs=8", "data.limit_train=400", f"out={folder}")
    calib("task=distill", f"run={folder}", "report.resamples=0", figures="built")
    return folder


def test_the_loss_is_the_divergence_from_the_teacher_and_needs_no_label():
    def constant(*probs):
        layer = torch.nn.Linear(3, 2)
        layer.weight.data.zero_(), layer.bias.data.copy_(torch.tensor(probs).log())
        return torch.nn.Sequential(torch.nn.Flatten(), layer)

    student = Student(constant(0.5, 0.5), constant(0.9, 0.1), 1)
    loss = student.training_step((to_unit(torch.rand(4, 3, 1, 1)), torch.full((4,), -7)), 0)
    assert loss.item() == pytest.approx(0.368064, abs=1e-5) and len(student.state_dict()) == 2


def test_the_student_is_one_pass_and_closer_to_its_teacher_than_a_member_is(run):
    teacher, student, member = (
        torch.tensor(stored(run, name).log_probs) for name in ("ensemble", "ensemble+distill", "sgd")
    )
    own, rival = (
        torch.nn.functional.kl_div(each, teacher, reduction="batchmean", log_target=True) for each in (student, member)
    )
    assert own < rival and load(run / "bundles/ensemble+distill+temperature").passes == 1
    (stage,) = (path.stem for path in run.glob("checkpoints/student_*.ckpt"))
    assert len(checkpoint(run, stage)["history"]) == 24


def test_it_stays_in_the_run_and_follows_its_teachers_name(calib, run):
    shutil.copytree(run, "run")
    written = {path: path.stat().st_mtime_ns for path in Path("run/checkpoints").rglob("*.*")}
    calib("task=distill", "run=run", "report.resamples=0")
    calib("task=evaluate", "run=run", "corruption=fog", "corruption.severities=1", "name=five", "report.resamples=0")
    assert {"five", "five+distill", "five+distill+temperature"} < set(
        results(Path("run")).query("shift == 'fog'").predictor
    )
    assert {path: path.stat().st_mtime_ns for path in written} == written
    calib("task=distill", "run=run", "distill.epochs=1", "report.resamples=0")
    (student,) = (each for each in RunFolder(Path("run")).records.predictors() if each.name == "five+distill")
    assert student.settings["distill.epochs"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("teacher", TEACHERS)
def test_any_predictor_can_teach(calib, teacher):
    calib(*TEACHERS[teacher], "report.resamples=0", "out=run")
    calib("task=distill", "run=run", f"distill.predictor={teacher}", "distill.epochs=1", "report.resamples=0")
    assert load(f"run/bundles/{teacher}+distill").passes == 1 and f"{teacher}+distill" in set(
        results(Path("run")).predictor
    )


def test_refusals(refusal, run):
    assert "needs run=" in refusal("task=distill")
    assert "is not one of sgd" in refusal("task=distill", f"run={run}", "distill.predictor=swag")
    assert "is for task=distill" in refusal(f"run={run}", "distill.epochs=3")
