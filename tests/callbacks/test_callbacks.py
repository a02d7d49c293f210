"""The callbacks in a stranger's Trainer, on a module that knows nothing of them."""

import copy
import os
import socket
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import start, status_of
from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from calib_lightning.callbacks import SWAG, SWAGBM


class Counter(LightningModule):
    """Its one weight equals the number of optimiser steps so far, so a mean says which snapshots were taken."""

    def __init__(self):
        super().__init__()
        self.inner = nn.ParameterDict({"weight": nn.Parameter(torch.zeros(1))})

    def training_step(self, batch):
        return -self.inner["weight"].sum()

    def validation_step(self, batch):
        self.log("val", -self.inner["weight"].sum(), batch_size=1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


class Unsized(IterableDataset):
    def __iter__(self):
        return iter(torch.zeros(6, 1))


def fit(callbacks, validate=False, ckpt_path=None, data=None, module=None, **arguments):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    saves = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
    trainer = Trainer(callbacks=callbacks, enable_checkpointing=saves, **{"max_epochs": 4} | quiet | arguments)
    loader = DataLoader(data or torch.zeros(6, 1))
    trainer.fit(module or Counter(), loader, loader if validate else None, ckpt_path=ckpt_path, weights_only=True)


def assert_observed(callback, observations):
    state = callback.moments.state_dict()
    assert callback.moments.count == len(observations)
    assert next(iter(callback.moments.sample(0).values())).item() == pytest.approx(np.mean(observations))
    assert state["squares"].item() / len(observations) == pytest.approx(np.var(observations), rel=1e-5)


@pytest.mark.parametrize(
    "arguments",
    [{}, {"validate": True}, {"validate": True, "val_check_interval": 0.5}, {"data": Unsized()}],
    ids=["no validation", "validation", "validation twice an epoch", "no length"],
)
def test_the_same_snapshots_whatever_the_loaders(arguments):
    swag, swagbm = SWAG(), SWAGBM(batch_size=5)
    fit([swag, swagbm], **arguments)
    assert_observed(swag, [18, 24])
    assert_observed(swagbm, [15, 20])  # Steps 13–17 and 18–22. The last two wait.


def test_accumulated_batches_are_one_step():
    swagbm = SWAGBM(batch_size=1, start=2, every=2)
    fit([swagbm], accumulate_grad_batches=2)
    assert_observed(swagbm, [8, 10, 12])


@pytest.mark.parametrize("data", [None, Unsized()])
def test_a_limit_on_batches_ends_the_epoch(data):
    swag = SWAG(start=1)
    fit([swag], limit_train_batches=2, data=data)
    assert_observed(swag, [4, 6, 8])


def test_a_run_counted_in_steps():
    swagbm = SWAGBM(batch_size=2, start=0, submodule="inner")
    fit([swagbm], max_epochs=None, max_steps=7)
    assert_observed(swagbm, [1.5, 3.5, 5.5])
    assert list(swagbm.moments.sample()) == ["weight"]


def one_of_two_ranks():
    fit([swagbm := SWAGBM(batch_size=2)], devices=2, strategy="ddp")
    held = swagbm.state_dict()["moments"] and swagbm.moments.sample(0)["inner.weight"].item()
    Path("rank" + os.environ["LOCAL_RANK"]).write_text(str(held))
    torch.distributed.barrier()


@pytest.mark.slow
def test_two_processes_hold_the_moments_once(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        loopback = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    ranks = [start(one_of_two_ranks, LOCAL_RANK=str(rank), **loopback) for rank in (0, 1)]
    assert list(map(status_of, ranks)) == [0, 0]
    assert [(tmp_path / f"rank{rank}").read_text() for rank in (0, 1)] == ["9.5", "None"]  # The mean of steps 7 to 12.


def test_a_strategy_that_would_lose_the_moments_is_refused():
    trainer = Trainer(accelerator="cpu", devices=2, strategy="ddp_spawn", logger=False)
    with pytest.raises(ValueError, match="use strategy='ddp'"):
        SWAG().setup(trainer, Counter(), "fit")


def test_a_callback_that_is_used_again_starts_afresh():
    swagbm = SWAGBM(batch_size=5)
    fit([swagbm], max_epochs=8)
    fit([swagbm])
    assert_observed(swagbm, [15, 20])


def test_a_callback_that_joins_too_late(tmp_path):
    fit([ModelCheckpoint(tmp_path, "last")], max_epochs=3)
    with pytest.raises(ValueError, match="would get 1"):
        fit([SWAG(start=0), ModelCheckpoint(tmp_path)], ckpt_path=tmp_path / "last.ckpt")


@pytest.mark.parametrize("after_validation", [False, True])
@pytest.mark.parametrize("epoch", [0, 2, 3])
def test_resuming_from_lightnings_own_checkpoint(tmp_path, after_validation, epoch):
    def collectors():
        return [SWAG(start=1), SWAGBM(batch_size=5, start=1), SWAGBM(batch_size=4, start=1, every=2)]

    def saver():
        return ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1, save_on_train_epoch_end=not after_validation)

    fit([*collectors(), saver()], validate=True)
    resumed = collectors()
    fit([*resumed, saver()], validate=True, ckpt_path=tmp_path / f"epoch={epoch}.ckpt")
    assert_observed(resumed[0], [12, 18, 24])
    assert_observed(resumed[1], [9, 14, 19])
    assert_observed(resumed[2], [11, 19])


@pytest.mark.parametrize(
    ("callback", "arguments", "message"),
    [
        (SWAG(start=3), {}, "would get 1"),
        (SWAG(start=9), {}, "would get 0"),
        (SWAGBM(), {}, "SWAGBM needs at least 2 observations and would get 1"),
        (SWAG(start=0), {"max_steps": 11}, "would get 1"),
        (SWAGBM(start=0, batch_size=4), {"max_steps": 7}, "would get 1"),
        (SWAG(), {"max_epochs": None, "max_steps": 50}, "share of max_epochs"),
        (SWAG(parameters="head"), {}, "no parameter matches"),
    ],
)
def test_what_cannot_work_is_refused_before_the_first_step(callback, arguments, message):
    module = Counter()
    with pytest.raises(ValueError, match=message):
        fit([callback], module=module, **arguments)
    assert module.inner["weight"].item() == 0


@pytest.mark.parametrize("arguments", [{"fast_dev_run": True}, {"max_epochs": 0}])
def test_a_dry_run_is_not_refused(arguments):
    swag = SWAG()
    fit([swag], **arguments)
    with pytest.raises(ValueError, match=r"no moments|at least 2"):
        swag.moments.sample()


@pytest.mark.parametrize("arguments", [{"start": 1.5}, {"start": -1}, {"every": 0}, {"rank": 1}, {"batch_size": 0}])
def test_bad_arguments(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        SWAGBM(**arguments)


class WithBatchNorm(LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 2))

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.3)


@pytest.mark.parametrize("submodule", ["", "net"])
def test_the_predictor_averages_draws_with_batchnorm_of_their_own(submodule):
    torch.manual_seed(0)
    inputs, module, swag = torch.randn(64, 4), WithBatchNorm(), SWAG(start=0, submodule=submodule)
    loader = DataLoader(list(zip(inputs, torch.arange(64) % 2, strict=True)), batch_size=16)
    Trainer(max_epochs=3, accelerator="cpu", callbacks=[swag], logger=False, enable_checkpointing=False).fit(
        module, loader
    )
    before = copy.deepcopy(module.state_dict())
    predictor = swag.predictor(module, iter(loader), members=3)
    torch.testing.assert_close(module.state_dict(), before, atol=0, rtol=0)
    assert module.training and all(parameter.requires_grad for parameter in module.parameters())

    members = []
    for weights in swag.moments.samples(0.5, range(3)):
        module.get_submodule(submodule).load_state_dict(weights, strict=False)
        torch.optim.swa_utils.update_bn(loader, module.net)
        members.append(module.net.eval()(inputs).softmax(1))
    torch.testing.assert_close(predictor(inputs).exp(), torch.stack(members).mean(0))
