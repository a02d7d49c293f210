"""The package on a stand-in for a GPU, and the stand-in itself."""

import gc

import pytest
import torch
from on_a_device import METHODS, EveryTaskAndMethod, narrow_vit  # noqa: F401
from second_device import DEVICE, second_device

from calib_lightning.base import CONF

FAULTS = {
    "a missing .to()": lambda there: there + torch.ones(3),
    "a missing .cpu()": lambda there: there.numpy(),
    "the host's generator": lambda there: torch.rand(3, device=there.device, generator=torch.Generator()),
    "the device's generator": lambda there: torch.rand(3, generator=torch.Generator(there.device)),
    "a module left behind": lambda there: torch.nn.Linear(3, 1)(there),
    "a list of both": lambda there: torch.cat([there * 2, torch.ones(3)]),
    "the device's indices": lambda there: torch.ones(3)[there.long()],
    "the host's values": lambda there: there.__setitem__(torch.tensor([0, 1]), torch.ones(2)),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_stand_in_refuses_what_cuda_does(fault):
    FAULTS[fault](torch.ones(3))
    with second_device(), pytest.raises((RuntimeError, TypeError), match="device"):
        FAULTS[fault](torch.ones(3).to(DEVICE))


def test_the_stand_in_allows_what_cuda_does():
    with second_device():
        there = torch.ones(3, device=DEVICE)
        assert (there * torch.tensor(2.0))[torch.tensor([0])].device == DEVICE
        assert there.to(DEVICE) is there and there.double().device == torch.ones(3).to(there).device == DEVICE
        assert torch.zeros(3).copy_(there).is_cpu and there.cpu().numpy().sum() == 3
        assert torch.nn.Linear(3, 1).to(DEVICE)(there).device == DEVICE


def test_the_stand_in_runs_out_of_memory_and_gets_it_back():
    with second_device(capacity=1000) as device:
        first = torch.ones(200, device=DEVICE)
        assert device.free_memory(DEVICE) == 200
        with pytest.raises(torch.OutOfMemoryError):
            first + 1
        del first
        gc.collect()
        assert device.in_use == 0


def test_no_method_is_left_out():
    configured = {path.stem for path in (CONF / "method").glob("*.yaml")}
    assert configured - set(METHODS) == {"swa", "swag_diag", "pretrained"}  # Those of swagbm, and a model as it is.


@pytest.mark.slow
class TestOnTheStandIn(EveryTaskAndMethod):
    @pytest.fixture
    def on_device(self):
        with second_device() as device:
            yield ["trainer.accelerator=cpu"]
        assert device.operations > 1000
