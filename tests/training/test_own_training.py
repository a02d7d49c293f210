"""Training with a user's own method, optimiser, scheduler, loss and transform."""

import json
import sys

import numpy as np
import own_parts
import pytest
import torch
from helpers import SWAGBM, TINY, TRAINING, checkpoint, job_in, request, results

from calib_lightning import load
from calib_lightning.base import VERSION
from calib_lightning.training import checkpointing

SHORT = [*TINY, "trainer.max_epochs=2", "method=sgd"]
RATES = "+trainer.callbacks._target_=own_parts.RatesInUse"
STEPS = np.arange(36) / 9  # In epochs, for four of them.


def custom(name, *more):
    return ["method=custom", f"method._target_=own_parts.{name}", *more]


def trained(folder, *overrides, stage="baseline"):
    own_parts.seen.clear()
    method, job = job_in(folder, *overrides)
    method.check(job)
    method.train(job)
    return checkpoint(folder, stage)


@pytest.fixture(scope="module")
def sgd(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("sgd"), *SHORT)


def test_a_training_step_alone_is_a_method_whose_bundle_needs_no_code(calib, sgd, tmp_path):
    calib(*SHORT, *custom("Plain"), "out=run")
    ours = checkpoint(tmp_path / "run", "baseline")
    torch.testing.assert_close(ours["state_dict"], sgd["state_dict"], atol=0, rtol=0)
    assert ours["history"] == sgd["history"]
    assert results(tmp_path / "run").predictor.tolist() == ["plain", "plain+temperature"]
    assert load("run/bundles/plain").classes == list("0123456789")
    assert json.loads((tmp_path / "run/bundles/plain/bundle.json").read_text())["release"] == VERSION


def test_overridden_hooks_break_neither_resuming_nor_the_schedule_nor_the_logs(calib, tmp_path):
    study, real_save = [*SHORT, *custom("Busy"), "trainer.max_epochs=3"], torch.save
    unbroken = trained(tmp_path / "unbroken", *study)
    assert own_parts.seen == pytest.approx(np.interp(STEPS[:27], [1.5, 2.7], [0.05, 0.0005]))
    assert [row["twice_the_epoch"] for row in unbroken["history"]] == [0, 2, 4]
    assert min(row["train_loss"] for row in unbroken["history"]) > 1.66  # The least that its own smoothed loss can be.
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(checkpointing, "WORK_PER_SAVE", 0)
        patch.setattr(torch, "save", lambda state, file: sys.exit() if state["epoch"] else real_save(state, file))
        calib(*study, "out=run")
    calib(*study, "out=run")
    resumed = checkpoint(tmp_path / "run", "baseline")
    torch.testing.assert_close(resumed["state_dict"], unbroken["state_dict"], atol=0, rtol=0)
    assert resumed["history"] == unbroken["history"]

    with pytest.raises(ValueError, match=r"calling own_parts\.Busy: if you trust it"):
        load("run/bundles/busy")
    method = load("run/bundles/busy", trust_code=True).members[0].backbone
    torch.testing.assert_close(method.average.state_dict(), method.network.state_dict())  # Set as training ended.


def test_swagbm_collects_over_steps_that_lightning_does_not_count(tmp_path):
    over = trained(tmp_path / "over", *SWAGBM, "+method._target_=own_parts.Manual", stage="collection")
    plain = trained(tmp_path / "plain", *SWAGBM, stage="collection")
    assert over["global_step"] == 0 and over["history"][-1]["swagbm_4_observations"] == 4
    assert over["history"][-1] == pytest.approx(plain["history"][-1], rel=1e-2)


def cosine(epochs, span, final=0.0, warmup=0.0):
    done = np.clip((epochs - warmup) / (span - warmup), 0, 1)
    return final + (0.05 - final) * (1 + np.cos(np.pi * done)) / 2


STEP_LR = "scheduler=custom scheduler._target_=torch.optim.lr_scheduler.StepLR +scheduler.gamma=0.5"
WARM = np.minimum(1, (STEPS + 1 / 9) / 1.5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("method=sgd scheduler=cosine scheduler.warmup=1.5", WARM * cosine(STEPS, 4, warmup=1.5)),
        ("method=sgd scheduler=constant", 0 * STEPS + 0.05),
        (f"method=sgd {STEP_LR} +scheduler.step_size=1 scheduler.warmup=1.5", WARM * 0.05 / 2 ** (STEPS // 1)),
        (f"method=sgd {STEP_LR} +scheduler.step_size=4 scheduler.interval=step", 0.05 / 2 ** (np.arange(36) // 4)),
        ("scheduler=cosine", cosine(STEPS, 2, 0.02)),
        ("scheduler=constant method.collection_lr=0.03", np.where(STEPS < 2, 0.05, 0.03)),
        (f"{STEP_LR} +scheduler.step_size=1", np.where(STEPS < 2, 0.05 / 2 ** (STEPS // 1), 0.02)),
        ("+method._target_=own_parts.OwnOptimizer method.collection_lr=0.03", np.interp(STEPS, [1, 1.8], [0.2, 0.03])),
        ("+method._target_=own_parts.OwnOptimizer +method.halves=true", np.array([0.2, 0.1, 0.08, 0.08]).repeat(9)),
    ],
)
def test_the_rate_in_use_follows_the_scheduler_and_is_the_one_logged(tmp_path, overrides, expected):
    collects = "method=sgd" not in overrides
    only = ["method.batch_size=4", "method.predictors=swagbm"] * collects
    found = trained(tmp_path, *TINY, *only, *overrides.split(), RATES, stage="collection" if collects else "baseline")
    assert own_parts.seen == pytest.approx(expected)
    assert [row["lr"] for row in found["history"]] == own_parts.seen[8::9]


def test_our_cosine_is_torchs(tmp_path):
    theirs = "scheduler=custom", "scheduler._target_=torch.optim.lr_scheduler.CosineAnnealingLR", "+scheduler.T_max=18"
    trained(tmp_path / "torch", *SHORT, *theirs, "scheduler.interval=step", RATES)
    expected = list(own_parts.seen)
    trained(tmp_path / "ours", *SHORT, "scheduler=cosine", RATES)
    assert own_parts.seen == pytest.approx(expected)


@pytest.mark.parametrize(
    "scheduler",
    [
        "OneCycleLR +scheduler.max_lr=0.01 +scheduler.total_steps=27 scheduler.interval=step",
        "ReduceLROnPlateau +scheduler.patience=0 +scheduler.threshold=0.99 scheduler.warmup=1.5",
    ],
)
def test_a_torch_scheduler_and_optimiser_resume_exactly(tmp_path, monkeypatch, scheduler):
    study = [*SHORT, "trainer.max_epochs=3", "optimizer=custom", "optimizer._target_=torch.optim.RMSprop"]
    study += ["scheduler=custom", *f"scheduler._target_=torch.optim.lr_scheduler.{scheduler}".split()]
    unbroken, real_save = trained(tmp_path / "unbroken", *study), torch.save
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(checkpointing, "WORK_PER_SAVE", 0)
        patch.setattr(torch, "save", lambda state, file: sys.exit() if state["epoch"] else real_save(state, file))
        trained(tmp_path / "run", *study)
    assert trained(tmp_path / "run", *study)["history"] == unbroken["history"]
    assert unbroken["history"][2]["lr"] < 0.2 * unbroken["history"][1]["lr"]


def test_any_optimiser_names_its_baseline_and_is_collected_over(calib, tmp_path):
    optimizer = (
        "optimizer=custom",
        "optimizer._target_=torch.optim.RMSprop",
        "optimizer.lr=1e-3",
        "+optimizer.alpha=0.9",
    )
    few = "method.predictors=[rmsprop,swagbm]", "method.calibrators=[]", "corruption=fog", "corruption.severities=1"
    calib(*SWAGBM, *optimizer, *few, "out=run")
    assert results(tmp_path / "run").predictor.unique().tolist() == ["rmsprop", "swagbm"]
    (group,) = checkpoint(tmp_path / "run", "collection")["optimizer_states"][0]["param_groups"]
    assert (group["alpha"], group["lr"]) == (0.9, pytest.approx(4e-4))
    assert "corruption_error" in (tmp_path / "run/corruptions.csv").read_text()


def test_a_loss_may_be_a_class_a_function_or_a_factory(sgd, tmp_path):
    expected = trained(tmp_path / "ours", *SHORT, "training.label_smoothing=0.2")["history"]
    assert expected != sgd["history"]
    for name, loss in enumerate(
        [
            "torch.nn.CrossEntropyLoss +training.loss.label_smoothing=0.2",
            "own_parts.smoothed +training.loss.amount=0.2",
            "own_parts.smoothed +training.loss.amount=0.2 +training.loss._partial_=true",
            "own_parts.smoothing +training.loss.amount=0.2",
        ]
    ):
        assert trained(tmp_path / str(name), *SHORT, *f"+training.loss._target_={loss}".split())["history"] == expected


def test_a_transform_changes_the_training_images_of_any_method(sgd, tmp_path):
    found = trained(tmp_path, *SHORT, *custom("Plain"), "+training.transform._target_=own_parts.blank")
    assert found["history"][-1]["train_loss"] > 2.28 > sgd["history"][-1]["train_loss"]  # Chance is log 10.


def test_nested_targets_make_a_model(tmp_path):
    first = "+model.first={_target_:torch.nn.Conv2d,_args_:[1,4,8,8]}"
    model = "model=custom", "model._target_=own_parts:stack", "+model.activation={_target_:torch.nn.ELU,_partial_:true}"
    backbone = job_in(tmp_path, *TRAINING, *model, first)[1].network.backbone
    assert [type(layer).__name__ for layer in backbone] == ["Conv2d", "ELU", "Flatten", "Linear"]


def test_which_new_settings_make_another_run():
    plain = request().training_settings()
    assert request("name=mine", "uncertainty_scores=energy", "report.baseline=swa").training_settings() == plain
    others = ["scheduler=cosine", "scheduler.warmup=1", "+training.loss._target_=a.b", "+method._target_=a.B"]
    assert all(request(other).training_settings() != plain for other in others)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("NoClassifier", "must be a subclass of calib_lightning.Classifier"),
        ("Missing", "has no attribute 'Missing'"),
        ("Plain +method.rho=1", "unexpected keyword argument 'rho'"),
        ("OtherArguments", "must have training_step(self, batch, batch_idx)"),
        ("Probabilities", "returns probabilities"),
        ("MembersLast", "member_logits gave float32 [3, 2, 10]"),
        ("NoLoss", "must return the loss"),
        ("Number", "must return a Tensor"),
        ("LossOfEachImage", "must be a scalar tensor with a gradient, not float32 [16]"),
        ("LateLayer", "must make its layers in __init__"),
        ("Manual +method.steps=false", "change no weight"),
        ("OwnObjectInCheckpoint", "would hold own_parts.RatesInUse"),
        ("OwnOptimizer +method.halves=true scheduler=cosine", "a scheduler of its own"),
        ("Plain training.mixup_alpha=1", "no effect unless Plain calls Classifier.training_loss"),
        ("Busy training.focal_gamma=2", "no effect unless Busy calls Classifier.loss"),
    ],
)
def test_a_broken_method_gets_one_line_and_leaves_no_checkpoint(refusal, tmp_path, overrides, message):
    assert message in refusal(*TINY, *custom(*overrides.split()))
    assert not list(tmp_path.glob("outputs/*/checkpoints/*"))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("method=custom", "method._target_= is required"),
        ("method=laplace +method._target_=own_parts.Plain", "there is no setting method._target_"),
        ("optimizer=custom optimizer._target_=builtins.list", "must make a torch Optimizer, not a list"),
        ("optimizer=custom optimizer._target_=torch.optim.Adam +optimizer.momentum=1", "argument 'momentum'"),
        ("scheduler=custom scheduler._target_=torch.optim.lr_scheduler.StepLR", "argument: 'step_size'"),
        ("scheduler.warmup=3", "collection starts (method.start) after 2"),
        ("method=sgd scheduler.warmup=500", "is in epochs, and training ends after 4"),
        ("+training.loss._target_=torch.nn.CrossEntropyLoss +training.loss.reduction=none", "it gave float32 [11]"),
        ("+training.loss._target_=torch.nn.ReLU", "must take (logits, labels) to a scalar loss"),
        ("+training.loss._target_=own_parts.smoothed training.focal_gamma=2", "choose one"),
        ("+training.loss._target_=own_parts.smoothed method=evidential", "has another loss"),
        ("+training.transform._target_=torch.nn.Flatten", "it gave float32 [2, 1024]"),
        ("+training.transform={_target_:torchvision.transforms.Normalize,mean:0.5,std:0.5}", "leave normalising"),
        ("name=swa", "two of this run's predictors would be called swa"),
        ("name=../up", "cannot be a folder's name"),
        ("report.style=no_such_style", "is neither a matplotlib style's name"),
    ],
)
def test_a_broken_part_is_refused_before_anything_is_written(refusal, tmp_path, overrides, message):
    assert message in refusal(*TINY, "data.batch_size=4", *overrides.split())
    assert not list(tmp_path.iterdir())
