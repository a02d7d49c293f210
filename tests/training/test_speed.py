"""Every fast path against the slow one that it stands for."""

import copy
import json

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from helpers import SWAGBM, TINY, checkpoint, job_in, results, stored
from scipy import stats
from torch import nn

from calib_lightning import load, study
from calib_lightning.analysis import results as summaries
from calib_lightning.base import standard_normal
from calib_lightning.data import TrainingLoader, to_unit
from calib_lightning.evaluation import inference
from calib_lightning.models import Network, find_batchnorm_folds, fold_batchnorm
from calib_lightning.models.convnets import preresnet, vgg16
from calib_lightning.posteriors import SwagMoments, gaussian, moments
from calib_lightning.predictors import copy_with_weights


class Awkward(nn.Module):
    """A convolution and a BatchNorm that must not be folded, for one of several reasons."""

    def __init__(self, way):
        super().__init__()
        self.way, self.conv = way, nn.Conv2d(3, 3, 1)
        self.norm = nn.BatchNorm2d(3, track_running_stats=way != "no statistics")
        if way == "hook":
            self.conv.register_forward_hook(lambda _, __, output: output.relu())

    def forward(self, pixels):
        features = self.conv(pixels)
        if self.way == "untraceable" and features.sum() > 0:
            features = -features
        other = {
            "skip": lambda: features,
            "conv twice": lambda: self.conv(pixels.flip(1)),
            "norm twice": lambda: self.norm(pixels),
            "weight read": lambda: self.conv.weight.sum(),
        }.get(self.way, lambda: 0)
        return (self.norm(features) + other()).mean((2, 3))


AWKWARD = ("skip", "conv twice", "norm twice", "weight read", "untraceable", "hook", "no statistics")
BACKBONES = {
    "vgg16bn": (lambda: vgg16(4, 3, True, 0.5), 13),
    "preresnet": (lambda: preresnet(4, 3, 8), 3),
    "resnet": (lambda: timm.create_model("resnet10t", num_classes=4), 14),
    "plain": (lambda: Awkward("not at all"), 1),
    **{way: (lambda way=way: Awkward(way), 0) for way in AWKWARD},
}


@pytest.mark.parametrize("name", BACKBONES)
def test_folding_changes_no_answer_and_no_shared_weight(name):
    torch.manual_seed(0)
    make, count = BACKBONES[name]
    network, pixels = Network(make(), [0.5], [0.25]).double().requires_grad_(False), torch.rand(4, 3, 32, 32).double()
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.weight.normal_(), layer.bias.normal_()
    network(pixels)
    before, folds = copy.deepcopy(network.eval()), find_batchnorm_folds(network)
    assert len(folds) == count
    torch.testing.assert_close(fold_batchnorm(copy_with_weights(network, {}), folds)(pixels), before(pixels))
    torch.testing.assert_close(network.state_dict(), before.state_dict(), atol=0, rtol=0)


def test_drawn_members_are_folded_unless_the_model_is_the_users(tmp_path):
    method, job = job_in(tmp_path, *SWAGBM, "method.predictors=[swag]")
    method.train(job)
    answers = []
    for kind, norms in (("cnn", 2), ("custom", 4)):
        job.network.recipe["model"]["kind"] = kind
        predictor = method.entry(job, "swag").predictor
        assert sum(isinstance(layer, nn.BatchNorm2d) for layer in predictor.members[0].modules()) == norms
        answers.append(predictor(job.example_inputs()))
    torch.testing.assert_close(*answers, atol=1e-5, rtol=0)


def collected(**options):
    generator, model = torch.Generator().manual_seed(0), nn.Conv2d(5, 7, 3).to(memory_format=torch.channels_last)
    found = SwagMoments(model, 4, 2, **options)
    for _ in range(14):
        for parameter in model.parameters():
            parameter.data.copy_(torch.randn(parameter.shape, generator=generator))
        found.update()
    return found


def test_neither_blocks_nor_groups_nor_autocast_change_a_draw(monkeypatch):
    alone = [collected().sample(2, seed) for seed in range(5)]
    monkeypatch.setattr(moments, "_BLOCK_FOR_A_THREAD", 13)
    monkeypatch.setattr(gaussian, "_CPU_BLOCK", 50)
    monkeypatch.setattr(gaussian, "_GROUP_VALUES", 700)
    with torch.autocast("cpu"):
        torch.testing.assert_close(list(collected().samples(2, range(5))), alone, atol=2e-6, rtol=0)


def test_half_precision_rounds_the_deviations_and_nothing_else():
    full, half = (collected(half_precision=half, offload=half).state_dict() for half in (False, True))
    assert torch.equal(half["deviations"], full["deviations"].bfloat16())
    assert all(torch.equal(half[key], full[key]) for key in ("origin", "offset", "squares"))
    torch.testing.assert_close(collected(half_precision=True).sample(), collected().sample(), atol=0.01, rtol=0)


@pytest.mark.parametrize("half", [False, True])
def test_the_stated_memory_is_what_is_held(half):
    found = collected(half_precision=half)
    tensors = [each for each in (*vars(found).values(), *found._pending) if isinstance(each, torch.Tensor)]
    assert sum(each.nbytes for each in tensors) == 4 * 322 * sum(moments.count_swag_vectors(4, 2, half, False))


def test_a_members_noise_is_normal_and_independent():
    keys = torch.randint(2**31 - 1, (8,), dtype=torch.int32, generator=torch.Generator().manual_seed(0))
    noise = standard_normal(keys, -20, 200_000).double().numpy()
    assert stats.kstest(noise.ravel(), "norm").pvalue > 0.01
    for values in (noise, noise**2):  # Between members, and between places.
        lagged = np.concatenate([values[:, 1024:], *(values[:1, 1024 - lag : -lag] for lag in (1, 2, 3, 16, 1024))])
        assert np.abs(np.corrcoef(lagged) - np.eye(13)).max() < 4 / np.sqrt(200_000)


def test_moves_that_are_drawn_together_never_repeat(tmp_path, monkeypatch):
    monkeypatch.setattr("calib_lightning.data.loaders._MOVED_AT_ONCE", 2 * 16 * 32 * 32)
    _, job = job_in(tmp_path, *TINY)
    moves = TrainingLoader(job.splits.train, job.data, 0)._moves(torch.Generator().manual_seed(0))
    assert len({next(moves).numpy().tobytes() for _ in range(7)}) == 7


@pytest.mark.parametrize(("side", "trains_in"), [(8, "32-true"), (9, "bf16-mixed")])
def test_auto_avoids_bfloat16_for_a_strided_convolution_on_one_pixel(monkeypatch, side, trains_in):
    monkeypatch.setattr("calib_lightning.base.kernels.has_bfloat16", lambda _: True)
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(1, 4, 8), torch.nn.Conv2d(4, 2, 3, stride=2, padding=1), torch.nn.Flatten()
    data = list(zip(torch.rand(60, 1, side, side), torch.arange(60) % 2, strict=True))

    def weights(precision):
        settings = "task=train", "method=sgd", "trainer.max_epochs=1", "trainer.accelerator=cpu"
        run = study(*settings, f"trainer.precision={precision}", model=torch.nn.Sequential(*layers), data=data)
        return checkpoint(run.folder, "baseline")["state_dict"]["network.backbone.0.weight"]

    assert torch.equal(weights("auto"), weights(trains_in))


def test_auto_is_bfloat16_where_the_hardware_has_it(calib, tmp_path, monkeypatch):
    def weights(has, precision):
        monkeypatch.setattr("calib_lightning.base.kernels.has_bfloat16", lambda _: has)
        calib(
            *TINY,
            "task=train",
            "method=sgd",
            "trainer.max_epochs=1",
            f"trainer.precision={precision}",
            f"out={has}{precision}",
        )
        return checkpoint(tmp_path / f"{has}{precision}", "baseline")["state_dict"]["network.backbone.head.weight"]

    plain = weights(True, "32-true")
    assert torch.equal(weights(False, "auto"), plain)
    assert torch.equal(half := weights(True, "auto"), weights(False, "bf16-mixed")) and not torch.equal(half, plain)


@pytest.mark.slow
def test_evaluation_in_bfloat16_is_close_is_labelled_and_leaves_attacks_alone(calib, tmp_path):
    attack = "attack=fgsm", "attack.budgets=[2/255]", "attack.limit=20", "method.predictors=[sgd,swag]"
    calib(*SWAGBM, *attack, "method.half_precision=true", "method.offload=true", "method.calibrators=[]", "out=run")
    run = tmp_path / "run"
    before, plain = results(run), {name: np.exp(stored(run, name).log_probs) for name in ("sgd", "swag")}
    calib("task=evaluate", "run=run", "speed.eval_precision=bf16-mixed")
    calib("task=evaluate", "run=run")  # The run remembers it.
    after = results(run)
    assert set(before["precision"]) == set(after.query("attack == 'fgsm'")["precision"]) == {"32-true"}
    assert set(after.query("attack == 'none'")["precision"]) == {"bf16-mixed"}
    pixels = to_unit(next(job_in(run, *SWAGBM)[1].splits.test.batches(60)))
    for name, expected in plain.items():
        assert 1e-5 < np.abs(np.exp(stored(run, name).log_probs) - expected).max() < 0.02
        np.testing.assert_allclose(load(run / "bundles" / name)(pixels).exp(), expected, atol=0.02)
    attacked = "attack == 'fgsm' and predictor == 'sgd'"
    assert after.query(attacked)["nll"].item() == before.query(attacked)["nll"].item()


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_a_fused_optimiser_takes_the_plain_ones_steps(tmp_path, optimizer):
    _, job = job_in(tmp_path, *TINY, f"optimizer={optimizer}")
    pixels, found = to_unit(next(job.splits.train.batches(8))), []
    for fused in (False, True):
        network = copy.deepcopy(job.network).double()
        stepper = job.optimizer.build(network, fused)
        for _ in range(3):
            stepper.zero_grad()
            network(pixels.double()).square().mean().backward()
            stepper.step()
        found.append(network.state_dict())
    torch.testing.assert_close(*found)


def test_clipping_works_in_mixed_precision(calib, tmp_path):
    clipped = "+trainer.gradient_clip_val=1e-9", "trainer.precision=bf16-mixed", "optimizer.weight_decay=0"
    calib(*TINY, "task=train", "method=sgd", "trainer.max_epochs=1", *clipped, "out=run")
    trained = checkpoint(tmp_path / "run", "baseline")["state_dict"]["network.backbone.head.weight"]
    torch.testing.assert_close(trained, job_in(tmp_path, *TINY)[1].network.backbone.head.weight)


def test_only_training_steps_are_compiled(calib, monkeypatch):
    batches = []
    monkeypatch.setattr(torch, "compile", lambda forward: lambda x: batches.append(len(x)) or forward(x))
    calib(*TINY, "task=train", "method=sgd", "trainer.max_epochs=1", "speed.compile=true")
    assert batches == [16] * 9


@pytest.mark.slow
def test_plain_attention_trains_the_same_weights_with_no_fused_backward_pass(calib, tmp_path):
    vit = "model=timm", "model.name=test_vit", "model.pretrained=false", "model.image_size=32"
    training = "task=train", "method=sgd", "trainer.max_epochs=1", "data.limit_train=60", "trainer.precision=32-true"
    weights = []
    for fused in (True, False):
        with torch.profiler.profile() as profile:
            calib(*vit, *training, f"speed.fused_attention={fused}", f"out={fused}")
        assert any("flash_attention_for_cpu_backward" in each.key for each in profile.key_averages()) == fused
        weights.append(checkpoint(tmp_path / str(fused), "baseline")["state_dict"])
    torch.testing.assert_close(*weights)


@pytest.mark.slow
def test_intervals_are_computed_once_and_alike_in_any_number_of_threads(calib, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    calib(*TINY, "method=sgd", "trainer.max_epochs=1", "corruption=fog", "out=run")
    table, kept = (tmp_path / "run/results.csv").read_bytes(), tmp_path / "run/records/summaries.json"
    with monkeypatch.context() as patch:
        patch.setattr(summaries, "summarise_outcomes", None)
        calib("task=evaluate", "run=run", "report.resamples=20")
    assert (tmp_path / "run/results.csv").read_bytes() == table
    kept.write_text("cut sh")
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    calib("task=evaluate", "run=run", "report.resamples=20")
    assert (tmp_path / "run/results.csv").read_bytes() == table
    calib("task=evaluate", "run=run", "report.resamples=30")
    assert (tmp_path / "run/results.csv").read_bytes() != table
    kept_for_results = [key for key in json.loads(kept.read_text())["summaries"] if key.startswith("results ")]
    assert len(kept_for_results) == len(results(tmp_path / "run"))


@pytest.mark.slow
def test_one_graph_evaluates_every_member_and_a_failed_compiler_stops_nothing(calib, tmp_path, monkeypatch, capsys):
    graphs, real = [], torch.compile

    def backend(graph, _):
        graphs.append(graph)
        if len(graphs) > 1:
            raise OSError("no C++ compiler")
        return graph

    monkeypatch.setattr(torch, "compile", lambda function: real(function, backend=backend))
    study = [*SWAGBM, "method.predictors=[swag,swagbm]", "data.eval_batch_size=25", "report.resamples=0"]
    for out, compiles in (("eager", "auto"), ("compiled", True), ("failed", True)):
        inference._compiled_call.cache_clear()
        torch.compiler.reset()
        calib(*study, f"speed.compile_evaluation={compiles}", f"out={out}")
        pd.testing.assert_frame_equal(results(tmp_path / out), results(tmp_path / "eager"))
    inference._compiled_call.cache_clear()
    assert len(graphs) == 2 and capsys.readouterr().err.count("going on without compiling, which failed: no C++") == 1
