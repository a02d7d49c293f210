"""Whole studies through the command line."""

import copy
import gc
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import yaml
from helpers import SWAGBM, TINY, checkpoint, job_in, metadata, random_images, request, results, stored, write_folders
from torch.nn import functional

from calib_lightning import load
from calib_lightning.data import make_splits
from calib_lightning.methods.sampler import BatchNormImages
from calib_lightning.posteriors import SwagMoments
from calib_lightning.training import LearningRateSchedule, SwagScheduler

METHODS = ["sgd", "swa", "swag_diag", "swag", "swagbm"]


@pytest.fixture(scope="module")
def original(calib, tmp_path_factory):
    folder = tmp_path_factory.mktemp("study") / "run"
    calib(*SWAGBM, f"out={folder}")
    return folder


@pytest.fixture(scope="module")
def drawn(calib, original, tmp_path_factory):
    """With its figures, of two predictors."""
    folder = tmp_path_factory.mktemp("drawn") / "run"
    shutil.copytree(original, folder, ignore=shutil.ignore_patterns("predictors.json", "variants.json"))
    calib(*SWAGBM, "method.predictors=[swag,swagbm]", "method.calibrators=[]", f"out={folder}", figures=True)
    return folder


@pytest.fixture
def study(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")


def written(folder, *parts):
    return {path: path.stat().st_mtime_ns for part in parts for path in folder.glob(part)}


def test_the_table_of_results(study):
    table = results(study)
    assert (
        ",".join(table.columns[:13])
        == "predictor,shift,severity,attack,epsilon,threat,n,accuracy,nll,ece,mce,brier,aurc"
    )
    clean = table[(table["shift"] == "clean") & (table.severity == 0) & (table.attack == "none")]
    assert list(clean.predictor) == [name + suffix for name in METHODS for suffix in ("", "+temperature")]
    assert (clean.n == 60).all() and clean.notna().all(axis=None)
    accuracy = clean[["accuracy", "accuracy_low", "accuracy_high"]].to_numpy()
    assert (accuracy[::2] == accuracy[1::2]).all()  # A temperature changes no label.
    assert clean.nll.nunique() == 10
    for row in clean.itertuples():
        found = stored(study, row.predictor)
        assert row.nll == pytest.approx(functional.nll_loss(torch.tensor(found.log_probs), torch.tensor(found.labels)))
        assert row.nll_low < row.nll < row.nll_high


def test_the_page_stands_alone(drawn):
    study = drawn
    page = (study / "report.html").read_text()
    figures = {path.stem for path in study.glob("figures/[!.]*")}
    assert figures >= {"metrics", "reliability", "reliability_modified", "covariance", "training"}
    for name in figures:
        assert (study / f"figures/{name}.png").read_bytes().startswith(b"\x89PNG")
    assert page.count('src="data:image/png') == len(figures)
    assert not re.search(r'(src|href)="(?!data:|#)', page)


@pytest.mark.slow
def test_a_report_is_rebuilt_without_checkpoints(calib, drawn, tmp_path):
    original, study = drawn, shutil.copytree(drawn, tmp_path / "run")
    for name in ("checkpoints", "figures"):
        shutil.rmtree(study / name)
    for name in ("results.csv", "report.html"):
        (study / name).unlink()
    calib("task=report", f"runs={study}", "report.resamples=20", figures=True)
    for path in [original / "results.csv", original / "report.html", *(original / "figures").iterdir()]:
        moved = path.read_bytes().replace(f"bundle={original}".encode(), b"bundle=run")  # In the verdict's command.
        assert (study / path.relative_to(original)).read_bytes() == moved


def test_a_folder_of_runs_gets_the_reports_that_are_missing(calib, study, original):
    (study / "results.csv").unlink()
    calib("task=report", f"runs={study.parent}", "report.resamples=20")
    assert results(study).equals(results(original))


def test_a_finished_study_computes_nothing_again(calib, study):
    parts = "checkpoints/**/*.*", "records/*/*"
    before = written(study, *parts)
    calib(*SWAGBM, f"out={study}")
    assert written(study, *parts) == before


def test_training_frees_its_posterior(calib):
    gc.collect()
    gc.disable()
    try:
        before = sum(type(each) is SwagMoments for each in gc.get_objects())
        calib(*SWAGBM, "task=train")
        assert sum(type(each) is SwagMoments for each in gc.get_objects()) == before
    finally:
        gc.enable()


def test_the_schedules(study):
    schedule = LearningRateSchedule(SwagScheduler(), span=100, collects=True, collection_lr=0.02)
    assert [schedule.rate(0.1, epoch) for epoch in (0, 50, 70, 90, 300)] == pytest.approx([0.1, 0.1, 0.06, 0.02, 0.02])
    last_step = np.arange(4) + 8 / 9
    for stage, points, rates in (("baseline", [2, 3.6], [0.05, 0.0005]), ("collection", [1, 1.8], [0.05, 0.02])):
        history = checkpoint(study, stage)["history"]
        assert [row["lr"] for row in history] == pytest.approx(np.interp(last_step, points, rates))


def test_the_head_can_learn_faster(calib, tmp_path):
    calib(*TINY, "task=train", "method=adam", "optimizer.head_lr_factor=10", "trainer.max_epochs=2", "out=a")
    groups = checkpoint(tmp_path / "a", "baseline")["optimizer_states"][0]["param_groups"]
    assert [(len(group["params"]), group["lr"]) for group in groups] == [(12, 1e-5), (2, pytest.approx(1e-4))]


def test_the_branched_baseline_is_plain_sgd(calib, study, tmp_path):
    calib(*TINY, "method=sgd", "out=plain")
    assert set(results(tmp_path / "plain").predictor) == {"sgd", "sgd+temperature"}
    np.testing.assert_array_equal(stored(tmp_path / "plain", "sgd").log_probs, stored(study, "sgd").log_probs)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["swa", "swag_diag", "swag"])
def test_a_method_alone_gives_what_it_gives_beside_swagbm(calib, study, tmp_path, method):
    calib(*TINY, f"method={method}", "method.members=3", "method.batchnorm_images=48", "method.calibrators=[]", "out=a")
    assert set(results(tmp_path / "a").predictor) == {"sgd", method}
    np.testing.assert_array_equal(stored(tmp_path / "a", method).log_probs, stored(study, method).log_probs)


def test_swa_is_the_mean_of_the_epochs_with_fresh_batchnorm(calib, tmp_path):
    """Rebuilt from Lightning's own checkpoints of each epoch, with torch's own BatchNorm update."""
    saver = "{_target_:pytorch_lightning.callbacks.ModelCheckpoint,dirpath:each,filename:'{epoch}',save_top_k:-1}"
    overrides = [*TINY, "method=swa", "method.predictors=[swa]", "method.start=1", "method.batchnorm_images=48"]
    calib(*overrides, f"+trainer.callbacks=[{saver}]", "out=a")
    states = [torch.load(f"each/epoch={epoch}.ckpt", weights_only=True)["state_dict"] for epoch in (1, 2, 3)]
    settings = request(*overrides)
    splits, network = make_splits(settings.data, torch.device("cpu")), settings.model.network(10, [0.0], [1.0])
    network.load_state_dict({key.removeprefix("network."): sum(s[key] for s in states) / 3 for key in states[0]})
    torch.optim.swa_utils.update_bn((splits.train.resident[:48] / 255).split(16), network)
    expected = network.eval()(splits.test.resident / 255).log_softmax(1).detach()
    np.testing.assert_allclose(stored(tmp_path / "a", "swa").log_probs, expected, atol=1e-4)
    assert not (tmp_path / "a/checkpoints/baseline.ckpt").exists()


def test_batchnorm_can_be_refreshed_on_images_as_training_augments_them(calib, tmp_path):
    overrides = [*TINY, "method=swa", "method.predictors=[swa]", "method.batchnorm_images=48", "model=fast_cnn"]
    overrides += ["data.flip=false", "data.shift=0", "+training.transform._target_=own_parts.darken", "out=a"]
    splits = make_splits(request(*overrides).data, torch.device("cpu"))
    (mean,), (std,) = splits.channel_statistics()
    pixels = splits.train.resident[:48] / 255
    for augment, seen in (("false", pixels), ("true", pixels / 2)):
        calib(*overrides, f"method.batchnorm_augment={augment}")  # The folder would refuse a training setting.
        (statistics,) = load(tmp_path / "a/bundles/swa").members.batchnorm
        # The first component of a 2 × 2 patch is twice its mean.
        expected = 2 * functional.avg_pool2d((seen - mean) / std, 2, 1).mean()
        assert statistics["backbone.whitening.norm.running_mean"][0].item() == pytest.approx(expected.item(), abs=1e-4)


def test_every_member_gets_the_same_augmented_images_and_no_generator_moves(tmp_path):
    _, job = job_in(tmp_path, *TINY, "training.augmix=true", "training.mixup_alpha=1")
    images = BatchNormImages(job, job.training_inputs.first(48), job.network, [], augment=True)
    before = torch.get_rng_state()
    first, second = (images.refresh(copy.deepcopy(job.network)) for _ in range(2))
    assert torch.equal(before, torch.get_rng_state())
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    plain = replace(images, augment=False).refresh(copy.deepcopy(job.network))
    assert not any(torch.equal(plain[name], first[name]) for name in first if "running" in name)


@pytest.mark.slow
def test_evaluation_settings_need_no_training(calib, study):
    before, table = written(study, "checkpoints/*.ckpt"), (study / "results.csv").read_text()
    calib(
        "task=evaluate",
        "corruption=none",
        f"run={study}",
        "method.scale=auto",
        "method.members=2",
        "report.resamples=0",
    )
    assert written(study, "checkpoints/*.ckpt") == before
    tuned = metadata(study)["swagbm"]
    assert tuned["members"] == 2
    for factor in (0.5, 2):
        calib(
            "task=evaluate",
            "corruption=none",
            f"run={study}",
            f"method.scale={tuned['scale'] * factor}",
            "method.predictors=[swagbm]",
            "report.resamples=0",
        )
        assert metadata(study)["swagbm"]["validation_nll"] > tuned["validation_nll"] or tuned["scale"] == 2**-7
    calib(*SWAGBM, f"out={study}")
    assert (study / "results.csv").read_text() == table


def test_stored_batchnorm_statistics_give_the_same_members(calib, study, original):
    shutil.rmtree(study / "records")
    calib("task=evaluate", f"run={study}", "data.eval_batch_size=7", "method.predictors=swagbm", "report.resamples=0")
    np.testing.assert_allclose(stored(study, "swagbm").log_probs, stored(original, "swagbm").log_probs, atol=1e-5)


def test_several_batch_sizes_on_a_subset_with_adam(calib, tmp_path):
    options = "method.batch_size=[2,4]", "method.parameters=[head]", "optimizer=adam", "method.calibrators=[]"
    calib(*SWAGBM, *options, "method.scale=0", "out=a")
    assert list(results(tmp_path / "a").predictor.unique()) == ["adam", *METHODS[1:4], "swagbm_2", "swagbm_4"]
    assert [metadata(tmp_path / "a")[name]["observations"] for name in ("swag", "swagbm_2", "swagbm_4")] == [2, 9, 4]
    states = checkpoint(tmp_path / "a", "collection")["callbacks"].values()
    assert sorted(len(state["moments"]["layout"]) for state in states if "moments" in state) == [2, 2, 2, 14]
    # With no noise, the subset's mean and the average of the rest make up SWA.
    np.testing.assert_allclose(*(stored(tmp_path / "a", name).log_probs for name in ("swag", "swa")), atol=1e-5)


def test_several_intervals_are_each_what_it_would_be_alone(calib, tmp_path):
    calib(*SWAGBM, "method.every=[1,2]", "method.predictors=swagbm", "method.calibrators=[]", "out=both")
    calib(*SWAGBM, "method.every=2", "method.predictors=swagbm", "method.calibrators=[]", "out=one")
    observations = {name: each["observations"] for name, each in metadata(tmp_path / "both").items()}
    assert observations == {"swagbm_every_1": 18 // 4, "swagbm_every_2": 9 // 4}
    together, alone = stored(tmp_path / "both", "swagbm_every_2"), stored(tmp_path / "one", "swagbm")
    np.testing.assert_array_equal(together.log_probs, alone.log_probs)


@pytest.mark.slow
def test_nothing_is_chosen_on_test_data_and_names_stay_text(calib, tmp_path):
    root = tmp_path / "données (v=2) <b>"
    write_folders(root / "train", *random_images(60, 2, (1, 8, 8)))
    found = []
    for seed in (1, 2):
        write_folders(root / "test", *random_images(10 * seed, 2, (1, 8, 8), seed))
        data = "data=folder", f"data.root={root}", "data.batch_size=8", "method.predictors=[sgd,swagbm]"
        calib(*SWAGBM, *data, "method.scale=auto", f"out=é [{seed}]")
        found.append(metadata(tmp_path / f"é [{seed}]"))
    assert found[0] == found[1]
    assert "(v=2) &lt;b&gt;" in (tmp_path / "é [1]/report.html").read_text()


def test_default_folders_are_named_for_the_training_settings(calib, tmp_path):
    quick = [*TINY, "task=train", "method=adam", "trainer.max_epochs=1"]
    calib(*quick)
    calib(*quick, "data.limit_test=9", "+trainer.log_every_n_steps=3")
    (folder,) = (tmp_path / "outputs").iterdir()
    assert re.fullmatch("digits-cnn-adam-[0-9a-f]{8}", folder.name)
    assert yaml.safe_load((folder / "config.yaml").read_text())["optimizer"]["name"] == "adam"
    calib("-m", *quick, "out=sweep")
    assert (tmp_path / "sweep" / folder.name / "config.yaml").exists()
    assert {path.name for path in tmp_path.iterdir()} - {"cache"} == {"outputs", "sweep"}


def test_other_training_settings_are_refused(refusal, study):
    before = written(study, "**/*.*")
    line = refusal(*SWAGBM, f"out={study}", "optimizer.lr=0.1", "seed=3")
    assert "seed was 0 and is now 3; optimizer.lr was 0.05 and is now 0.1" in line
    assert "method.rank was 20 and is now 5" in refusal("task=evaluate", f"run={study}", "method.rank=5")
    assert written(study, "**/*.*") == before


def test_data_may_move_but_not_change(calib, refusal, tmp_path):
    command = [*TINY, "task=train", "method=sgd", "data=folder", "out=a"]
    write_folders(tmp_path / "here", *random_images(40, 2, (1, 8, 8)))
    calib(*command, "data.root=here")
    (tmp_path / "here").rename(tmp_path / "there")
    calib(*command, "data.root=there")
    write_folders(tmp_path / "there", *random_images(44, 2, (1, 8, 8)))
    assert "the training images differ" in refusal(*command, "data.root=there")


@pytest.mark.parametrize("file", ["config.yaml", "records/predictors.json"])
def test_a_newer_format_is_refused(refusal, study, file):
    (study / file).write_text(re.sub(r'(format"?: )\d', r"\g<1>99", (study / file).read_text(), count=1))
    assert "has format 99" in refusal("task=report", f"runs={study}")


@pytest.mark.parametrize("pattern", ["checkpoints/collection.ckpt", "records/swag-*/clean.safetensors"])
def test_a_damaged_file_is_named_and_can_be_made_again(calib, refusal, study, original, pattern):
    (path,) = study.glob(pattern)
    path.write_bytes(path.read_bytes()[:500])
    assert f"{path} is damaged" in refusal(*SWAGBM, f"out={study}")
    path.unlink()
    calib(*SWAGBM, f"out={study}")
    assert results(study).equals(results(original))
