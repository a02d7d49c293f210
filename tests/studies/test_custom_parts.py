"""Data, calibrators, scores, metrics and posteriors of a user's own, by `_target_`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import TINY, job_in, metadata, results, stored
from pytorch_lightning import LightningDataModule, Trainer
from scipy.special import logsumexp
from scipy.stats import multivariate_normal
from sklearn.metrics import top_k_accuracy_score
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset
from torchvision.transforms.functional import to_pil_image

from calib_lightning import Classifier, UserError, load, save
from calib_lightning.data import to_unit
from calib_lightning.runs import VALIDATION, Condition
from examples.ddu import DDU
from examples.ivon import IVON
from examples.small_parts import noisy_digits

DATA = ["data=custom", "data._target_=examples.small_parts.noisy_digits", "+data.noise=0.2", "data.shift=0"]
PARTS = ["method.calibrators=[temperature,{_target_:examples.small_parts.Isotonic}]", "abstention.score=ddu"]
PARTS += ["+scores.ddu._target_=examples.ddu.DDU", "+metrics.top2._target_=examples.small_parts.top2"]
POSTERIOR = ["method=custom", "method._target_=examples.ivon.IVON", "+method.sample_size=20000", "optimizer.lr=0.2"]
TESTS = [
    "attack=fgsm",
    "attack.budgets=[8/255]",
    "attack.limit=10",
    "ood=custom",
    f"ood.custom._target_={__name__}.noise",
]
STUDY = [*TINY, *DATA, *PARTS, *POSTERIOR, *TESTS, "method.members=3", "data.limit_train=700", "abstention.risk=0.4"]


def noise():
    return TensorDataset(torch.rand(40, 1, 8, 8), torch.arange(40) % 2)


@pytest.fixture(scope="module")
def run(calib, tmp_path_factory):
    folder = tmp_path_factory.mktemp("parts")
    calib(*STUDY, f"out={folder}")
    return folder


@pytest.fixture
def copy(run, tmp_path):
    return shutil.copytree(run, tmp_path / "copy")


def test_every_part_is_in_the_tables(run):
    clean = results(run).query("shift == 'clean' and attack == 'none'").set_index("predictor")
    assert list(clean.index) == [
        name + kind for name in ("ivon", "ivon_sampled") for kind in ("", "+temperature", "+isotonic")
    ]
    record = stored(run, "ivon+isotonic")
    expected = top_k_accuracy_score(record.labels, np.exp(record.log_probs), k=2, labels=range(10))
    assert clean.at["ivon+isotonic", "top2"] == pytest.approx(expected) and clean["top2_low"].notna().all()
    assert set(pd.read_csv(run / "abstention.csv")["score"]) == {"ddu"}
    assert pd.read_csv(run / "ood.csv").query("score == 'ddu'")["predictor"].nunique() == 6
    assert "mutual_information" in stored(run, "ivon_sampled").uncertainties
    attack = Condition(attack="fgsm", epsilon=8 / 255, threat="white_box", steps=1)
    assert stored(run, "ivon+isotonic", attack).extras["distance"].max() > 0  # Though no gradient passes scikit-learn.


def test_a_flexible_calibrator_is_not_judged_by_its_own_rows(run):
    record = stored(run, "ivon+isotonic", VALIDATION)
    in_sample = -record.log_probs[np.arange(len(record.ids)), record.labels].mean()
    assert metadata(run)["ivon+isotonic"]["validation_nll"] > in_sample + 0.01


def test_a_bundle_holds_them_and_asks_before_it_calls_them(run, tmp_path):
    with pytest.raises(UserError, match=r"calibrator is made by calling examples.small_parts.Isotonic"):
        load(run / "bundles/ivon+isotonic")
    with pytest.raises(UserError, match=r"score is made by calling examples.ddu.DDU"):
        load(run / "bundles/ivon")
    bundle = load(save(load(run / "bundles/ivon_sampled+isotonic", trust_code=True), tmp_path / "b"), trust_code=True)
    prediction = bundle.predict(to_unit(job_in(run, *STUDY)[1].splits.test.at_once()))
    record = stored(run, "ivon_sampled+isotonic")
    assert prediction.log_probs.exp().numpy() == pytest.approx(np.exp(record.log_probs), abs=1e-3)
    assert prediction.uncertainties["ddu"].numpy() == pytest.approx(record.uncertainties["ddu"], rel=1e-3, abs=1e-3)


def test_recalibrating_keeps_them_unless_told_otherwise(run, calib, refusal):
    pixels, labels = noisy_digits(0.5)[:300]
    for number, (image, label) in enumerate(zip(pixels, labels.tolist(), strict=True)):
        Path(f"site/{label}").mkdir(parents=True, exist_ok=True)
        to_pil_image(image).save(f"site/{label}/{number}.png")
    words = ["task=calibrate", f"bundle={run}/bundles/ivon+isotonic", "input=site", "data.duplicates=keep"]
    assert "trust_code=true" in refusal(*words, "out=same")
    calib(*words, "trust_code=true", "out=same")
    old, new = (load(folder, trust_code=True) for folder in (run / "bundles/ivon+isotonic", "same"))
    assert (new.manifest.name, new.score) == ("ivon+isotonic", "ddu")
    images = new.read(*sorted(Path("site/3").iterdir()))
    assert not torch.allclose(new(images), old(images))
    torch.testing.assert_close(new.predict(images).uncertainties["ddu"], old.predict(images).uncertainties["ddu"])

    plain = new.recalibrate("site", calibrator="temperature", duplicates="keep")
    assert load(save(plain, "plain"), trust_code=True).manifest.name == "ivon+temperature"
    assert "cannot be traced" in refusal("task=export", "bundle=same", "trust_code=true", "out=isotonic.pt2")
    calib("task=export", "bundle=plain", "trust_code=true", "out=ddu.pt2")
    _, uncertainty, _ = torch.export.load("ddu.pt2").module()(images)
    torch.testing.assert_close(uncertainty, old.predict(images).uncertainties["ddu"], rtol=1e-3, atol=1e-3)


def test_members_and_a_scores_arguments_change_without_training(copy, calib):
    trained = (copy / "checkpoints/baseline.ckpt").read_bytes()
    before = stored(copy, "ivon").uncertainties["ddu"]
    calib("task=evaluate", f"run={copy}", "method.members=2", "+scores.ddu.shrinkage=0.5", "attack=none")
    assert metadata(copy)["ivon_sampled"]["members"] == 2
    assert not np.allclose(stored(copy, "ivon").uncertainties["ddu"], before)
    assert (copy / "checkpoints/baseline.ckpt").read_bytes() == trained


def test_a_report_needs_none_of_their_code(copy, calib, refusal, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(copy / "a stranger"))
    calib("task=report", f"runs={copy}", "abstention.score=ddu", "abstention.risk=0.3")
    assert json.loads((copy / "summary.json").read_text())["abstention"]["score"] == "ddu" and "top2" in results(copy)
    assert "score=dud is not one of" in refusal("task=report", f"runs={copy}", "abstention.score=dud")
    refused = refusal("task=evaluate", f"run={copy}")
    assert all(name in refused for name in ("noisy_digits", "Isotonic", "DDU", "top2", "IVON", "trust_code=true"))


class Module(LightningDataModule):
    """Training and validation images from one data set, told apart by their samplers alone."""

    def setup(self, stage):
        if stage == "fit":
            self.digits = noisy_digits()

    def train_dataloader(self):
        return DataLoader(self.digits, 64, sampler=SubsetRandomSampler(range(300)), drop_last=True)

    def val_dataloader(self):
        return DataLoader(self.digits, 64, sampler=SubsetRandomSampler(range(300, 350)))

    def test_dataloader(self):
        return DataLoader(TensorDataset(*self.digits[-100:]), 64, shuffle=True)


def in_parts():
    digits = noisy_digits()
    return {
        "train": TensorDataset(*digits[:300]),
        "val": TensorDataset(*digits[300:350]),
        "test": TensorDataset(*digits[-100:]),
    }


def in_groups():
    digits = noisy_digits()
    digits.groups = np.arange(len(digits)) // 10
    return digits


def test_a_data_module_and_a_dict_give_the_same_splits(tmp_path):
    words = [*TINY, "data=custom", "data.shift=0", "data.holdout=0", "data.limit_train=null", "data.limit_test=null"]
    module, parts = (
        job_in(tmp_path, *words, f"data._target_={__name__}.{name}")[1].splits for name in ("Module", "in_parts")
    )
    assert [len(images) for images in (module.train, module.validation, module.test)] == [300, 50, 100]
    assert (module.training_fingerprint, module.test.fingerprint) == (
        parts.training_fingerprint,
        parts.test.fingerprint,
    )
    grouped = job_in(tmp_path, *words, f"data._target_={__name__}.in_groups")[1].splits
    assert not set(grouped.train.rows // 10) & set(grouped.test.rows // 10)


class Forgetful:
    def fit(self, features):
        self.centre = features.mean(0).numpy()

    def __call__(self, features):
        return (features - torch.from_numpy(self.centre)).norm(dim=1)


class Misnamed(Classifier):
    def sample(self, seed):
        return {"weight": torch.zeros(1)}


class WithMembers(Classifier):
    def __init__(self, network, members):
        super().__init__(network)
        assert members == 4

    def sample(self, batch, count): ...


def test_a_class_without_a_posterior_keeps_members_and_sample_for_itself(tmp_path):
    method, job = job_in(
        tmp_path, *TINY, "method=custom", f"method._target_={__name__}.WithMembers", "+method.members=4"
    )
    assert method.wanted(job) == ["withmembers"] and method.training_settings()["members"] == 4


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["data=custom"], "data._target_= is required"),
        (["data=custom", "data._target_=builtins.list"], "has no items"),
        (
            ["data=custom", "data._target_=builtins.object"],
            "must give a Dataset, a dict of them or a LightningDataModule",
        ),
        (["method.calibrators=[{_target_:no.Such}]"], "could not make method.calibrators._target_=no.Such"),
        (["method.calibrators=[{_target_:torch.nn.Identity}]"], "must have fit(log_probs, labels)"),
        (["+scores.entropy._target_=torch.sum"], "is one of ours"),
        (["+scores.total._target_=torch.sum"], "a value for each image"),
        ([f"+scores.far._target_={__name__}.Forgetful", "abstention.score=far"], "a bundle cannot hold the score far"),
        ([f"+scores.far._target_={__name__}.Forgetful", "data.folds=2"], "no data.folds"),
        (["+metrics.nll._target_=examples.small_parts.top2"], "a column nll of its own"),
        (["method=custom", f"method._target_={__name__}.Misnamed"], "those of named_parameters(), such as 'network."),
    ],
)
def test_a_part_that_would_fail_is_refused_before_training(refusal, words, message):
    assert message in refusal(*TINY, "method=sgd", *words, "out=run")
    assert not Path("run").exists()


def test_ddu_is_the_density_of_a_gaussian_mixture():
    features = torch.randn(90, 3, generator=torch.Generator().manual_seed(0)) * torch.tensor([1, 2, 0.5])
    labels = (torch.arange(90) % 3 == 0).long()
    score = DDU(shrinkage=0)
    score.fit(features, labels)
    by_class = [features[labels == label].numpy() for label in (0, 1)]
    terms = [
        np.log(len(rows) / 90) + multivariate_normal(rows.mean(0), np.cov(rows.T, bias=True)).logpdf(features)
        for rows in by_class
    ]
    assert score(None, features).numpy() + 1.5 * np.log(2 * np.pi) == pytest.approx(-logsumexp(terms, axis=0), abs=1e-4)


@pytest.mark.slow
def test_ivon_finds_the_posterior_of_a_quadratic_loss():
    """For a loss ½ Σ aᵢ (θᵢ − cᵢ)², the optimum has h = a and m = a c / (a + δ)."""
    curvature = torch.tensor([[0.5, 4.0]])

    class Quadratic(IVON):
        def training_loss(self, batch):
            return (curvature * (self.network.weight - 1).square()).sum() / 2

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.02)

    torch.manual_seed(0)
    method = Quadratic(nn.Linear(2, 1, bias=False), sample_size=10, hessian=1, decay=0.5, memory=0.995)
    trainer = Trainer(max_epochs=1, barebones=True, accelerator="cpu")
    trainer.fit(method, DataLoader(range(2000)))
    assert method.hessian.tolist() == pytest.approx([0.5, 4], rel=0.3)
    draws = torch.cat([method.sample(seed)["network.weight"] for seed in range(2000)]).detach()
    assert draws.mean(0).tolist() == pytest.approx([0.5, 4 / 4.5], abs=0.06)
    assert draws.var(0).tolist() == pytest.approx([1 / 10, 1 / 45], rel=0.3)
