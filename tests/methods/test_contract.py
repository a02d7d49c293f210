"""What evaluation, attacks and saliency rely on, for every predictor of every method."""

from pathlib import Path

import pytest
import torch
from helpers import TINY, job_in

from calib_lightning import load, save
from calib_lightning.bundles import export_folder, save_bundles
from calib_lightning.data import Preprocessing, to_unit
from calib_lightning.evaluation import ExplainSettings, InferenceSettings, compute_saliency
from calib_lightning.monitoring import Reference, Sample, assess_shift, assessment
from calib_lightning.runs import PredictorInfo
from calib_lightning.testing import check_predictor

BASE = [*TINY, "trainer.max_epochs=2", "method.calibrators=[temperature]"]
VIT = [
    *(setting for setting in BASE if not setting.startswith("model.")),
    *("model=timm", "model.name=test_vit", "model.pretrained=false", "model.image_size=32", "optimizer=adam"),
]
OWN_MEMBERS = ["method._target_=examples.batch_ensemble.BatchEnsemble", "+method.size=2"]
METHODS = {
    "sgd": [*BASE, "method=sgd", "method.calibrators=[temperature,vector,dirichlet]"],
    "adam": [*BASE, "method=adam"],
    "swagbm": [*BASE, "trainer.max_epochs=4", "method.batch_size=4", "method.members=2", "method.batchnorm_images=32"],
    "swag, fast CNN with AugMix": [
        *BASE,
        *("model=fast_cnn", "method=swag", "method.start=0", "method.members=2", "method.batchnorm_images=32"),
        *("method.batchnorm_augment=true", "training.augmix=true", "training.mixup_alpha=0.2"),
    ],
    "laplace": [*BASE, "method=laplace", "method.members=3", "method.prior_precision=100"],
    "laplace, all": [*BASE, "method=laplace", "method.members=3", "method.prior_precision=1e3", "method.layers=all"],
    "laplace, ViT": [*VIT, "method=laplace", "method.members=3", "method.prior_precision=1e3", "method.layers=all"],
    "mc_dropout": [*BASE, "method=mc_dropout", "method.members=3"],
    "mc_dropout, ViT": [*VIT, "method=mc_dropout", "method.members=3", "+model.proj_drop_rate=0.1"],
    "ensemble": [*BASE, "method=ensemble", "method.members=2"],
    "evidential": [*BASE, "method=evidential", "method.evidence=softplus", "method.kl_weight=1"],
    "evidential, ViT": [*VIT, "method=evidential"],
    "binary_evidential": [*BASE, "method=binary_evidential", "method.kl_weight=0.1"],
    "binary_evidential, ViT": [*VIT, "method=binary_evidential"],
    "binary_evidential, separate": [*BASE, "method=binary_evidential", "method.separate=true"],
    "custom": [*BASE, "method=custom", "method._target_=examples.sam.SAM"],
    "custom, own members": [*BASE, "method=custom", *OWN_MEMBERS],
    "swag, own members": [
        *BASE,
        "method=swag",
        "method.start=0",
        "method.members=2",
        "+" + OWN_MEMBERS[0],
        OWN_MEMBERS[1],
    ],
    "pretrained": [*VIT[:-5], "model=custom", "model._target_=own_parts.fixed_model", "method=pretrained"],
}


def has_own_members(predictor):
    return predictor.members.count > len(predictor.members)


@pytest.fixture(scope="module", params=METHODS)
def trained(request, tmp_path_factory):
    folder, overrides = tmp_path_factory.mktemp("contract"), METHODS[request.param]
    method, job = job_in(folder, *overrides)
    method.check(job)
    method.train(job)
    predictors = {entry.info.name: entry.predictor for entry in method.entries(job)}
    assert {name.partition("+")[0] for name in predictors} == set(method.predictor_names(job.baseline))
    return predictors, to_unit(next(job.splits.test.batches(5))), lambda: job_in(folder, *overrides)


def test_no_method_is_left_out():
    configured = {path.stem for path in (Path(__file__).parents[2] / "conf/method").glob("*.yaml")}
    assert configured - set(METHODS) == {"swa", "swag_diag", "swag"}  # Which are among SWAGBM's predictors.


def test_answers_are_distributions_that_depend_on_the_image_alone(trained):
    predictors, pixels, _ = trained
    for predictor in predictors.values():
        log_probs = predictor.train()(pixels)  # Which must not switch dropout on.
        torch.testing.assert_close(log_probs.exp().sum(1), torch.ones(5))
        one_by_one = torch.cat([predictor(image[None]) for image in pixels])
        torch.testing.assert_close(one_by_one, log_probs, atol=1e-3, rtol=1e-4)
        assert torch.equal(predictor.predict(pixels).log_probs, log_probs)


def test_it_passes_the_public_checks(trained):
    predictors, pixels, _ = trained
    assert [check_predictor(predictor, pixels) for predictor in predictors.values()] == [None] * len(predictors)


def test_gradients_reach_the_pixels_and_nothing_else(trained):
    predictors, pixels, _ = trained
    for predictor in predictors.values():
        inputs = pixels.clone().requires_grad_()
        predictor(inputs)[:, 0].sum().backward()
        assert (inputs.grad.abs().sum((1, 2, 3)) > 0).all()
        assert all(parameter.grad is None for parameter in predictor.parameters())


def test_it_has_the_uncertainties_of_its_kind(trained):
    predictors, pixels, _ = trained
    for name, predictor in predictors.items():
        own = {"mutual_information", "spread"} if predictor.members.count > 1 else set()
        own |= {"vacuity"} if "evidential" in name else set()
        prediction = predictor.predict(pixels)
        assert set(prediction.uncertainties) == {"one_minus_confidence", "entropy", *own}
        assert all(values.shape == (5,) and (values >= 0).all() for values in prediction.uncertainties.values())
        assert set(prediction.per_class) == own & {"spread", "vacuity" if "binary" in name else ""}
        for score, values in prediction.per_class.items():
            assert torch.equal(values[range(5), prediction.log_probs.argmax(1)], prediction.uncertainties[score])
            assert values.shape == (5, 10) and (values > 0).all()


def test_it_comes_back_from_its_run_folder(trained):
    predictors, pixels, reopen = trained
    method, job = reopen()
    for entry in method.entries(job):
        torch.testing.assert_close(entry.predictor(pixels), predictors[entry.info.name](pixels), atol=1e-6, rtol=0)


def test_it_comes_back_from_its_bundle_and_from_an_exported_one(trained, tmp_path):
    predictors, pixels, _ = trained
    named = [(PredictorInfo(name, name), predictor) for name, predictor in predictors.items()]
    save_bundles(tmp_path / "bundles", named, Preprocessing(1, 32, 32), list("0123456789"))
    name = list(predictors)[-1]
    export_folder(tmp_path / "bundles" / name, tmp_path / "alone")
    folders = [*((each, tmp_path / "bundles" / each) for each in predictors), (name, tmp_path / "alone")]
    for name, folder in folders:
        loaded = load(folder, trust_code="pretrained" in name or has_own_members(predictors[name]))
        torch.testing.assert_close(
            vars(loaded.predict(pixels)), vars(predictors[name].predict(pixels)), atol=1e-6, rtol=0
        )
        assert loaded.members.passes == predictors[name].members.passes
    saved_again = load(save(loaded, tmp_path / "again"), trust_code=True)
    assert torch.equal(saved_again(pixels), loaded(pixels)) and saved_again.passes == loaded.passes


def test_it_is_monitored_and_every_member_adapts(trained, tmp_path, monkeypatch):
    # These models are weak and the images strange, for which adaptation would decline.
    monkeypatch.setattr(assessment, "LEAST_ACCURACY_FOR_PRIOR", 0)
    monkeypatch.setattr(assessment, "_MOST_STRANGE", 1)
    predictors, _, reopen = trained
    predictor, splits, plain = list(predictors.values())[-1], reopen()[1].splits, InferenceSettings()
    reference = Reference.fit(predictor, splits.train, splits.validation, splits.holdout, plain)
    save_bundles(
        tmp_path, [(PredictorInfo("it", "it"), predictor)], Preprocessing(1, 32, 32), splits.classes, {"it": reference}
    )
    loaded, faint = load(tmp_path / "it", trust_code=True), 0.3 + 0.3 * to_unit(next(splits.test.batches(60)))
    before, adapted = (
        predictor(faint),
        assess_shift(predictor, reference, Sample.of(predictor, [faint], plain), plain).adapted(),
    )
    moved = (adapted.run_members(faint).logits - predictor.run_members(faint).logits).abs().amax((1, 2))
    has_batchnorm = any("BatchNorm" in type(each).__name__ for each in predictor.modules())
    assert (moved > 0).tolist() == [has_batchnorm] * len(moved) and torch.equal(predictor(faint), before)
    torch.testing.assert_close(loaded.adapted(faint)(faint).exp(), adapted(faint).exp(), atol=0.01, rtol=0)
    check_predictor(adapted, faint[:4])


def test_it_averages_over_mirror_images(trained):
    predictors, pixels, _ = trained
    plain = list(predictors.values())[-1].calibrated(torch.nn.Identity())
    check_predictor(mirroring := plain.mirroring(), pixels)
    torch.testing.assert_close(mirroring(pixels).exp(), (plain(pixels).exp() + plain(pixels.flip(3)).exp()) / 2)


def test_it_has_saliency_maps(trained):
    predictors, pixels, _ = trained
    settings = ExplainSettings(predictor=None, images=5, layer=None, budget=0.01, steps=1)
    if has_own_members(predictor := list(predictors.values())[-1]):
        with pytest.raises(ValueError, match="members share"):
            compute_saliency(predictor, pixels, torch.arange(5), settings)
        return
    maps = compute_saliency(predictor, pixels, torch.arange(5), settings)["mean"]
    assert maps.shape == (2, 5, 32, 32) and 0 < maps.max() <= 1
