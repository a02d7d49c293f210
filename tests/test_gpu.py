"""What only a GPU can show."""

import copy
import gc
import shutil

import numpy as np
import pytest
import torch
from helpers import SWAGBM, checkpoint, job_in, results
from on_a_device import SIGNATURE, EveryTaskAndMethod, narrow_vit  # noqa: F401
from pytorch_lightning import Callback
from torch import nn

from calib_lightning import callbacks
from calib_lightning.base import device_memory
from calib_lightning.methods.baseline import baseline_stage
from calib_lightning.posteriors import SwagMoments
from calib_lightning.training import checkpointing
from calib_lightning.training.speed import GraphedStep

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

ON_GPU = [*SWAGBM, "trainer.accelerator=gpu", "trainer.precision=auto", "speed.graphs=auto"]
WITH_DROPOUT = [*(each for each in ON_GPU if not each.startswith("model.")), "model=vgg16bn", "optimizer.lr=0.01"]


@pytest.fixture(autouse=True)
def _repeatable(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)


@pytest.mark.parametrize("half", [False, True])
def test_replayed_steps_equal_launched_ones(half):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(0.5), nn.Flatten(), nn.Linear(288, 4)
    initial, batches = nn.Sequential(*layers).cuda(), torch.randn(4, 16, 3, 8, 8).cuda()

    def trained(graphed):
        model = copy.deepcopy(initial)
        forward, optimizer = GraphedStep(model, model) if graphed else model, torch.optim.SGD(model.parameters(), 0.1)
        torch.manual_seed(1)
        for batch in batches:
            with torch.autocast("cuda", torch.bfloat16, half, cache_enabled=False):
                loss = forward(batch).float().square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return model.state_dict()

    launched = trained(False)
    assert not torch.equal(launched["0.weight"], initial[0].weight)
    torch.testing.assert_close(trained(True), launched, atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize(
    "options",
    [[], ["optimizer=adam", "training.mixup_alpha=1"], ["training.pgd_budget=4/255", "+trainer.gradient_clip_val=1"]],
)
def test_graphs_change_no_weight(calib, tmp_path, options):
    for graphs in ("true", "false"):
        calib(
            *WITH_DROPOUT, *options, "task=train", "method.parameters=[head]", f"speed.graphs={graphs}", f"out={graphs}"
        )
    ours, theirs = (checkpoint(tmp_path / name, "collection")["state_dict"] for name in ("true", "false"))
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


def test_a_run_resumes_exactly(calib, tmp_path):
    study, save = [*WITH_DROPOUT, "task=train", "method.parameters=[head]"], torch.save
    calib(*study, "out=unbroken")

    def stopping_save(state, file):
        if state["epoch"] == 3 and "collection" in file.name:
            raise SystemExit
        save(state, file)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(checkpointing, "WORK_PER_SAVE", 0)
        patch.setattr(torch, "save", stopping_save)
        calib(*study, "out=run")
    calib(*study, "out=run")
    ours, theirs = (checkpoint(tmp_path / name, "collection") for name in ("run", "unbroken"))
    torch.testing.assert_close(ours["state_dict"], theirs["state_dict"], atol=0, rtol=0)
    assert ours["history"] == theirs["history"]


class NoWaiting(Callback):
    """From the second step of an epoch to its last, waiting for the GPU is an error."""

    watched = 0

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.watched += torch.cuda.get_sync_debug_mode() != 0
        torch.cuda.set_sync_debug_mode("default" if batch_idx + 1 == trainer.num_training_batches else "error")


def test_a_step_never_waits_for_the_gpu(tmp_path):
    _, job = job_in(tmp_path, *ON_GPU, "data.batch_size=4", "trainer.max_epochs=2", "training.mixup_alpha=1")
    guard, collector = NoWaiting(), callbacks.SWAGBM(start=0)
    try:
        job.train(baseline_stage(job), lambda: [collector, guard])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert guard.watched == 2 * (job.steps_per_epoch - 1) > 50 and collector.moments.count == 7


@pytest.mark.parametrize("offload", [False, True])
def test_a_seed_names_the_same_draw_as_on_the_cpu(offload):
    def draw(device):
        model = nn.Conv2d(64, 64, 3).to(device, memory_format=torch.channels_last)
        moments, generator = SwagMoments(model, 4, 2, offload=offload), torch.Generator().manual_seed(0)
        for _ in range(12):
            for parameter in model.parameters():
                parameter.data.copy_(torch.randn(parameter.shape, generator=generator))
            moments.update()
        assert moments.state_dict()["deviations"].is_cpu == (offload or device == "cpu")
        return moments.sample(seed=5)

    torch.testing.assert_close(draw("cuda"), draw("cpu"), atol=1e-4, rtol=0, check_device=False)


def test_graphs_change_no_weight_of_the_vit(calib, tmp_path, narrow_vit):  # noqa: F811
    try:
        for graphs in ("true", "false"):
            calib(*SIGNATURE, "task=train", "+trainer.deterministic=true", f"speed.graphs={graphs}", f"out={graphs}")
    finally:
        torch.use_deterministic_algorithms(False)
    ours, theirs = (checkpoint(tmp_path / name, "collection")["state_dict"] for name in ("true", "false"))
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


def test_a_card_that_runs_out_of_memory_gives_the_same_answers(calib, tmp_path, monkeypatch):
    """Batches are sized for a card with no end, and meet one of 300 MB."""
    study = [*WITH_DROPOUT, "method=sgd", "trainer.max_epochs=1", "data.limit_test=null", "trainer.precision=32-true"]
    study = [each for each in study if not each.startswith("method.")]
    calib(*study, "task=train", "out=roomy")
    shutil.copytree(tmp_path / "roomy", tmp_path / "tight")
    tests = "task=evaluate", "trainer.accelerator=gpu", "attack=fgsm", "attack.budgets=0.03", "attack.batch_size=359"
    calib(*tests, "run=roomy")
    gc.collect()
    torch.cuda.empty_cache()
    monkeypatch.setattr(device_memory, "free_memory", lambda _: 2**50)
    before = torch.cuda.memory_stats()["num_ooms"]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 3e8) / torch.cuda.mem_get_info()[1])
    try:
        calib(*tests, "run=tight")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_stats()["num_ooms"] > before
    np.testing.assert_allclose(*(results(tmp_path / name)["nll"] for name in ("tight", "roomy")), rtol=0.01)


class TestOnTheGpu(EveryTaskAndMethod):
    @pytest.fixture
    def on_device(self):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        yield ["trainer.accelerator=gpu", "trainer.precision=auto"]
        assert torch.cuda.max_memory_allocated() > before


def test_clean_images_are_evaluated_in_bfloat16_where_the_card_has_it(calib, tmp_path):
    calib(*ON_GPU, "out=run")
    expected = "bf16-mixed" if torch.cuda.is_bf16_supported(False) else "32-true"
    assert set(results(tmp_path / "run")["precision"]) == {expected}
