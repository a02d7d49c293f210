"""Every task and method on a device other than the host. test_gpu.py runs them on CUDA, and CI on a stand-in."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from helpers import TRAINING, job_in, results, stored, write_table

from calib_lightning import load
from calib_lightning.data import to_unit

SMALL = [*TRAINING, "data.limit_train=100", "data.limit_test=20", "trainer.max_epochs=2", "report.resamples=0"]
CNN = [*SMALL, "model.widths=[6,12]"]
DRAWS = ["method.start=0", "method.members=2", "method.batchnorm_images=32"]
TESTED = ["corruption=fog", "corruption.severities=3", "attack=quick", "attack.limit=6", "attack.quick_pgd.steps=2"]
METHODS = {
    "sgd": ["training.pgd_budget=2/255", "training.pgd_steps=1", "training.class_weights=balanced", "tta=flip"],
    "adam": ["training.mixup_alpha=1", "method.calibrators=[temperature,dirichlet]", "method.tune_on=corrupted"],
    "swagbm": [
        *(*DRAWS, "method.batch_size=2", "method.offload=true", "method.half_precision=true"),
        *("method.predictors=[sgd,swa,swag_diag,swagbm]", "attack.threats=[white_box,transfer,one_member,fresh_draws]"),
    ],
    "swag": [*DRAWS, "method.scale=auto", "method.batchnorm_augment=true", "method.calibrators=[vector]"],
    "laplace": ["method.members=2"],
    "mc_dropout": ["method.members=2"],
    "ensemble": ["method.members=2", "training.augmix=true", "training.prime=0.5"],
    "evidential": ["method.kl_weight=1"],
    "binary_evidential": ["method.separate=true", "method.kl_weight=0.1", "model.widths=[4]"],
    "custom": ["method._target_=examples.batch_ensemble.BatchEnsemble", "+method.size=2"],
}
SIGNATURE = [
    *("+experiment=vit_cifar100_swagbm", "data=digits", "model.pretrained=false", "model.image_size=48"),
    *("data.limit_train=140", "data.limit_test=12", "trainer.max_epochs=4", "method.batch_size=2", "method.members=2"),
    *("corruption.severities=3", "attack.limit=4", "attack.quick_pgd.steps=2", "report.resamples=0"),
]


@pytest.fixture
def narrow_vit(monkeypatch):
    """`model=vit` with two narrow blocks."""
    import timm

    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda *a, **k: create(*a, **k, embed_dim=24, depth=2, num_heads=2))


def tiny_dinov2(folder):
    """Writes one with random weights. Its mask token gets no gradient."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16, "patch_size": 4}
    transformers.Dinov2Model(transformers.Dinov2Config(**sizes)).save_pretrained(folder)
    transformers.ViTImageProcessor(size=16).save_pretrained(folder)
    return ["model=transformers", f"model.name={folder}"]


def assert_bundles_answer_as_recorded(run, settings):
    """On the host, and within the rounding of bfloat16."""
    pixels = to_unit(job_in(run, *settings)[1].splits.test.at_once()).cpu()
    for name in results(run)["predictor"].unique():
        expected = torch.from_numpy(stored(run, name).log_probs).exp()
        bundle = load(run / "bundles" / name, trust_code=True)
        torch.testing.assert_close(bundle(pixels).exp(), expected, atol=0.05, rtol=0)


class EveryTaskAndMethod:
    """A subclass gives the fixture `on_device`: the settings that put a study there. The first also puts a bundle."""

    @pytest.mark.parametrize("method", METHODS)
    def test_a_study_gives_bundles_that_answer_alike_on_the_host(self, calib, tmp_path, on_device, method):
        study = [*CNN, *TESTED, f"method={method}", *METHODS[method], *on_device]
        calib(*study, "out=run")
        if method != "custom":
            calib("task=explain", "run=run", "explain.images=2", "explain.steps=1", "report.resamples=0", on_device[0])
        assert set(results(tmp_path / "run").query("attack != 'none'")["precision"]) == {"32-true"}
        assert_bundles_answer_as_recorded(tmp_path / "run", study)

    @pytest.mark.parametrize("deterministic", [False, True])
    def test_the_signature_recipe(self, calib, tmp_path, on_device, narrow_vit, deterministic):
        study = [*SIGNATURE, *on_device, f"+trainer.deterministic={deterministic}"]
        try:
            calib(*study, "out=run")
            assert_bundles_answer_as_recorded(tmp_path / "run", study)
        finally:
            torch.use_deterministic_algorithms(False)
        table = results(tmp_path / "run")
        assert table["predictor"].nunique() == 10 and {"fgsm", "pgd"} < set(table["attack"])

    def test_every_corruption_and_attack(self, calib, tmp_path, on_device):
        tests = ["corruption=all", "corruption.severities=5", "corruption.limit=4", "attack.limit=4"]
        tests += [
            "attack=[fgsm,pgd_l2,apgd,confidence,cw]",
            "attack.budgets=0.1",
            "attack.apgd.steps=2",
            "attack.cw.steps=10",
            "attack.cw.searches=1",
        ]
        tests += ["attack.pgd_l2.steps=2", "attack.confidence.steps=2", "+trainer.deterministic=true"]
        try:
            calib(*CNN, "method=sgd", "method.calibrators=[]", *tests, *on_device, "out=run")
        finally:
            torch.use_deterministic_algorithms(False)
        table = results(tmp_path / "run")
        assert table["shift"].nunique() == 20 and {"fgsm", "pgd_l2", "apgd", "confidence", "cw"} < set(table["attack"])

    @pytest.mark.parametrize("finetune", ["head", "lora", "all"])
    def test_fine_tuning(self, calib, tmp_path, on_device, finetune):
        write_table(tmp_path, 90)
        study = [*SMALL, *TESTED, "data=csv", "data.root=labels.csv", *tiny_dinov2(tmp_path / "dinov2")]
        study += [f"model.finetune={finetune}", "method=swag", *DRAWS, "optimizer.lr=0.01", *on_device]
        calib(*study, "out=run")
        assert_bundles_answer_as_recorded(tmp_path / "run", study)

    def test_a_model_as_it_is(self, calib, tmp_path, on_device):
        model = "model=custom", "model._target_=own_parts.fixed_model", "model.mean=[0]", "model.std=[1]"
        calib("task=evaluate", *model, *TESTED, "data.limit_test=20", "data.calibration=0.1", *on_device, "out=run")
        assert set(results(tmp_path / "run")["predictor"]) == {"pretrained", "pretrained+temperature"}

    def test_distilling_and_choosing_an_ensemble(self, calib, tmp_path, on_device):
        for seed in (0, 1):
            calib(*CNN, "method=swag", *DRAWS, *on_device, f"seed={seed}", f"out=search/{seed}")
        calib("task=distill", "run=search/0", "distill.epochs=1", "report.resamples=0", on_device[0])
        assert "swag+distill" in set(results(tmp_path / "search/0")["predictor"])
        calib("task=ensemble", "runs=search", "members=2", *TESTED, "report.resamples=0", on_device[0], "out=both")
        assert "ensemble" in set(results(tmp_path / "both")["predictor"])
        calib("task=report", "runs=search", "report.resamples=0", "out=compared")
        assert Path("compared/report.html").exists()

    def test_serving_a_bundle(self, calib, tmp_path, on_device):
        write_table(tmp_path, 240)
        write_table(tmp_path / "site", 90, seed=1, noise=120)
        data = "data=csv", "data.root=labels.csv", "data.limit_train=null", "+test_sets.site=site/labels.csv"
        scores = "adapt=true", "uncertainty_scores=[energy,mahalanobis,novelty]", "ood=digits"
        calib(*CNN, *data, "data.limit_test=40", *scores, "method=swag", *DRAWS, *on_device, "out=run")
        bundle, images = "bundle=run/bundles/swag+temperature", "input=site/images"
        calib("task=monitor", bundle, images, on_device[0], "out=watched")
        calib("task=predict", bundle, images, on_device[0], "adapt=true", "out=adapted.csv")
        for_site = "input=site/labels.csv", "method.calibrators=[vector]", "out=for_site"
        calib("task=calibrate", bundle, *for_site, on_device[0])
        calib("task=predict", bundle, images, on_device[0], "out=labels_of_site.csv")
        calib("task=export", bundle, "out=model.pt2")

        assert Path("watched/monitor.json").exists() and len(pd.read_csv("adapted.csv")) == 90
        pixels = load("for_site").read(*sorted(Path("site/images").iterdir()))
        probabilities = torch.export.load("model.pt2").module()(pixels)[0]
        np.testing.assert_allclose(pd.read_csv("labels_of_site.csv")["confidence"], probabilities.amax(1), atol=5e-3)

    def test_a_dry_run(self, calib, tmp_path, on_device, narrow_vit, capsys):
        calib(*SIGNATURE, *on_device, "dry_run=true")
        assert "Every stage works" in capsys.readouterr().out
        assert not (tmp_path / "outputs").exists()
