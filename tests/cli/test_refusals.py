"""Bad settings get one clear line, before anything is written."""

from pathlib import Path

import pytest
from helpers import SWAGBM, TINY, random_images, request, write_folders

from calib_lightning.base import log, progress, show_messages
from calib_lightning.callbacks import first_collection_epoch
from calib_lightning.methods import footprint

CONF = Path(__file__).parents[2] / "conf"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("trainer.max_epoch=3", "no setting trainer.max_epoch; did you mean trainer.max_epochs?"),
        ("metod=swag", "did you mean method?"),
        ("method=swagg", "method=swagg is not one of adam, binary_evidential, custom, ensemble"),
        ("+method.rnak=3", "there is no setting method.rnak"),
        ("+colour=red", "there is no setting colour"),
        ("method=sgd method.rank=3", "method.rank is not a setting of the chosen method"),
        ("experiment=vit_cifar100_swagbm", "+experiment="),
        ("+experiment=nothing", "experiment=nothing is not one of"),
        ("swagbm", "write key=value"),
        ("task=fit", "task=fit is not one of"),
        ("trainer.gradient_clip_val=1", "+trainer.gradient_clip_val="),
        ("+trainer.gradient_clip=1", "did you mean gradient_clip_val?"),
        ("+trainer.max_steps=5", "use trainer.max_epochs"),
        ("trainer.precision=8", "Precision"),
        ("trainer.devices=0", "is not a positive number"),
        ("trainer.num_nodes=2", "needs the command on each node"),
        ("logger=wandb logger.project=a/b", "logger.project=a/b"),
        ("trainer.max_epochs=0", "trainer.max_epochs=0: should be greater than 0"),
        ("trainer.max_epochs=2", "swag needs at least 2 observations and would get 1"),
        ("method.batch_size=500", "swagbm needs at least 2 observations and would get 0"),
        ("method.start=1.5", "method.start=1.5"),
        ("method.rank=1", "rank must be 0"),
        ("method.scale=big", "should be 'auto'"),
        ("method.scale=nan", "method.scale=nan"),
        ("method.predictors=[laplace]", "no laplace here"),
        ("method.parameters=[blocks.11]", "names begin with features, head"),
        ("method=swag method.batch_size=10", "batch_size is for method=swagbm"),
        ("optimizer.lr=-1", "optimizer.lr=-1: should be greater than 0"),
        ("data.limit_train=8", "raise data.limit_train"),
        ("data.validation=0.6 data.holdout=0.6", "lower data.validation"),
        ("data.shift=32", "out of its frame"),
        ("data.root=mine", "add data=folder"),
        ("data=imagenet", "needs data.root="),
        ("data=cifar10 data.root=nowhere", "nowhere does not exist"),
        ("data=cifar10 data.root=.", "expected torchvision's cifar10 files"),
        ("model=timm", "model.name= is required"),
        ("model=timm model.name=resnet19", "timm has no such model"),
        ("model=vit model.image_size=50", "multiple of 16"),
        ("model=preresnet164 model.depth=21", "6n + 2"),
        ("model=custom model._target_=no.such.Thing", "No module named"),
        ("model=custom model._target_=torch.nn.Flatten", "must return logits (2, 10), not shape (2, 1024)"),
        ("corruption=blur", "corruption=blur is not one of all, brightness"),
        ("corruption.severities=[1,6]", "corruption.severities=6: should be less than or equal to 5"),
        ("corruption.severity=3", "did you mean corruption.severities?"),
        ("+corruption.severity=3", "corruption: there is no setting severity"),
        ("corruption.quick.names=[rain]", "there is no corruption 'rain'"),
        ("corruption.root=nowhere", "nowhere is not a folder"),
        ("corruption.frost_photographs=.", "no PNG or JPEG"),
        ("report.corruptions=[rain]", "there is no corruption 'rain'"),
        ("attack.budgets=8", "did you mean 8/255?"),
        ("attack.budgets=8/0", "neither a number nor a fraction"),
        ("attack.threats=[black_box]", "should be 'white_box'"),
        ("attack.transfer_from=other", "needs transfer among attack.threats"),
        ("attack.threats=[transfer] method.predictors=[swag]", "need sgd among method.predictors"),
        ("training.pgd_budget=8", "less than or equal to 1"),
        ("training.pgd_budget=8/255 trainer.precision=bf16-true", "use a mixed trainer.precision"),
        ("task=explain", "needs run="),
        ("ood=digits", "the data that the model was trained on"),
        ("ood=folder", "needs ood.folder.root="),
        ("task=evaluate", "has no weights to test: give run="),
        ("task=evaluate run=.", "is not a run folder"),
        ("task=report", "needs runs="),
        ("task=report runs=[a,b]", "found no run"),
        ("method=evidential training.label_smoothing=0.1", "method=evidential has another loss"),
        ("method=binary_evidential training.focal_gamma=2", "method=binary_evidential has another loss"),
        ("method=evidential attack.threats=[transfer]", "this method trains no baseline"),
        ("method=laplace training.focal_gamma=2", "curvature of a likelihood"),
        ("method=laplace method.prior_precision=0", "should be greater than 0"),
        ("method=mc_dropout method.dropout=0.1 model=mnist_cnn", "set this model's own"),
        ("method=ensemble method.members=1", "greater than or equal to 2"),
        ("method=pretrained", "needs weights for every layer"),
        ("method.calibrators=[platt]", "should be 'temperature', 'vector' or 'dirichlet'"),
        ("training.label_smoothing=0.1 training.focal_gamma=2", "choose one"),
        ("training.pgd_budget=0.1 training.mixup_alpha=0.2", "choose one"),
        ("training.pgd_budget=0.1 training.augmix=true", "augmix_consistency=0"),
        ("abstention.risk=5", "abstention.risk=5: should be less than 1"),
        ("abstention.score=margin", "is not one of one_minus_confidence"),
        ("members=3", "a method's own number is method.members"),
        ("task=ensemble", "needs runs="),
        ("task=ensemble runs=a members=1", "greater than or equal to 2"),
        ("task=ensemble runs=a optimizer.lr=1", "optimizer.lr cannot be set"),
    ],
)
def test_a_bad_setting(refusal, tmp_path, overrides, message):
    assert message in refusal(*overrides.split())
    assert not list(tmp_path.iterdir())


def test_a_trainer_argument_that_does_not_suit_the_data(refusal):
    assert "trainer: `val_check_interval` (500)" in refusal(*SWAGBM, "+trainer.val_check_interval=500")


@pytest.mark.parametrize("resident_gb", [0, 1])
def test_a_damaged_test_image_is_found_before_training(refusal, tmp_path, resident_gb):
    for seed, part in enumerate(("train", "test")):
        write_folders(tmp_path / part, *random_images(40, 2, (1, 8, 8), seed))
    (tmp_path / "test/class001/0003.png").write_text("not an image")
    line = refusal("data=folder", "data.root=.", f"data.resident_gb={resident_gb}", "method=sgd")
    assert f"cannot read the image {tmp_path / 'test/class001/0003.png'}" in line
    assert not (tmp_path / "outputs").exists()


def test_a_posterior_that_cannot_fit(refusal, monkeypatch, tmp_path):
    monkeypatch.setattr(footprint, "free_memory", lambda device: 10_000_000)
    line = refusal()
    assert "cannot fit" in line and "method.rank" in line and "method.parameters" in line
    monkeypatch.undo()
    monkeypatch.setattr(footprint.shutil, "disk_usage", lambda path: type("Usage", (), {"free": 30_000_000}))
    assert "of disk (30.0MB free)" in refusal(f"out={tmp_path / 'a'}")
    assert not list(tmp_path.iterdir())


def test_the_printed_size_is_the_posteriors(calib, capsys, tmp_path):
    calib(*SWAGBM, "task=train", "out=a", "model.widths=[32,64]")
    printed = capsys.readouterr().err
    assert printed.startswith("Posterior: 3.42MB")  # 65,834 weights × 4 bytes × ((3 + 2) + (4 + 4)) vectors.
    sizes = [(tmp_path / f"a/checkpoints/{stage}.ckpt").stat().st_size for stage in ("collection", "baseline")]
    assert sizes[0] - sizes[1] == pytest.approx(3.42e6, rel=0.01)


def test_a_loss_that_turns_nan(refusal, calib, tmp_path):
    line = refusal(*TINY, "method=sgd", "optimizer.lr=1e30", "out=a")
    assert "NaN" in line and "lower optimizer.lr" in line
    calib(*TINY, "task=train", "method=sgd", "out=a")  # The folder held nothing to lose, so it is free again.
    assert "lower method.collection_lr" in refusal(*SWAGBM, "method.collection_lr=1e30", "out=b")
    assert not (tmp_path / "b/checkpoints/collection.ckpt").exists()


@pytest.mark.parametrize("name", ["config.yaml", "results.csv"])
def test_someone_elses_files_are_not_overwritten(refusal, tmp_path, name):
    (tmp_path / name).write_text("mine: 1\n")
    assert name in refusal(*SWAGBM, "out=.")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "mine: 1\n")]


def test_a_users_config_with_a_built_in_name(refusal, tmp_path):
    (tmp_path / "mine/method").mkdir(parents=True)
    (tmp_path / "mine/method/swag.yaml").write_text("rank: 5\n")
    assert "would be ignored" in refusal("--config-dir", "mine", "method=swag")


@pytest.mark.parametrize("start", ["", "# Mine\n# @package _global_\n", "\ufeff# @package _global_\n"])
def test_an_experiment_whose_header_hydra_would_miss(refusal, tmp_path, start):
    (tmp_path / "mine/experiment").mkdir(parents=True)
    (tmp_path / "mine/experiment/x.yaml").write_text(start + "seed: 5\n")
    assert "must begin with the line" in refusal("--config-dir", "mine", "+experiment=x")


@pytest.mark.parametrize("path", sorted(CONF.glob("*/*.yaml")), ids=lambda path: f"{path.parent.name}={path.stem}")
def test_every_config_composes(path):
    group = path.parent.name
    name = ["model.name=resnet18"]
    target = ["ood.custom._target_=a.B" if group == "ood" else f"{group}._target_=calib_lightning.Classifier"]
    needed = {"timm": name, "transformers": name, "finetune": name, "custom": target}.get(path.stem, [])
    settings = request(f"{'+' * (group == 'experiment')}{group}={path.stem}", *needed)
    if group in ("data", "method", "optimizer", "scheduler"):
        assert getattr(settings, group).name == path.stem


@pytest.mark.parametrize(("epochs", "start"), [(100, 60), (5, 3)])
def test_the_signature_recipe(epochs, start):
    full = request("+experiment=vit_cifar100_swagbm")
    assert (full.trainer.max_epochs, full.method.batch_size, full.method.members) == (100, [10], 30)
    assert (full.data.name, full.model.image_size, full.optimizer.name) == ("cifar100", 224, "adam")
    assert first_collection_epoch(full.method.start, epochs) == start


def test_a_message_does_not_leave_half_a_progress_bar_before_the_next(capsys):
    show_messages()
    for _ in progress([1], "Brief"):
        log.info("first")
    log.info("second")
    assert capsys.readouterr().err.split() == ["first", "second"]


def test_fine_tuning_goes_with_any_method():
    recipe = ["+experiment=finetune", "model.name=resnet18"]
    assert request(*recipe).method.name == "swagbm"
    assert request(*recipe, "method=evidential").method.name == "evidential"
