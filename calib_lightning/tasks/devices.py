"""Which devices and ranks a job has, and keeping a sweep's jobs off each other's GPUs."""

import os
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Self

from filelock import FileLock, Timeout

from calib_lightning.base import UserError, cache_folder

_SECONDS_BETWEEN_TRIES = 0.25  # How long a job waits before it looks for a free GPU again.
# Slurm's names for an interactive job. `srun -n4 --pty bash` starts one shell, not four.
_INTERACTIVE_JOB_NAMES = ("bash", "zsh", "sh", "interactive")


@dataclass(frozen=True)
class DeviceRequest:
    """The devices that a job asks for."""

    accelerator: str
    count: int  # On each node.
    indices: list[int] | None = None  # If the user has named the devices.

    @classmethod
    def of(cls, accelerator: str, devices: object) -> Self:
        """Read `trainer.devices`, in any form that Lightning takes."""
        if str(devices) in ("auto", "-1"):
            return cls(accelerator, len(visible_gpus(accelerator)) or 1)
        if str(devices).isdecimal() and int(str(devices)):
            return cls(accelerator, int(str(devices)))
        if isinstance(devices, str) and "," in devices:
            devices = devices.replace(",", " ").split()
        if isinstance(devices, list) and devices and all(str(index).isdecimal() for index in devices):
            indices = sorted({int(index) for index in devices})
            return cls(accelerator, len(indices), indices)
        raise UserError(f"trainer.devices={devices} is not a positive number, a list such as [0,2], or auto")


@dataclass(frozen=True)
class RankInfo:
    """A process's place in a job: its rank, the number of ranks, and how many of those are on each node."""

    rank: int
    size: int
    per_node: int

    def environment(self) -> dict[str, str]:
        """Return the environment variables that torchrun would set for this rank."""
        node, local = divmod(self.rank, self.per_node)
        values = {"RANK": self.rank, "WORLD_SIZE": self.size, "LOCAL_RANK": local, "GROUP_RANK": node}
        return {name: str(value) for name, value in values.items()}


def visible_gpus(accelerator: str) -> list[str]:
    """Return the GPUs that this accelerator setting may use, as CUDA_VISIBLE_DEVICES names them."""
    if accelerator not in ("auto", "gpu", "cuda"):
        return []
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in map(str.strip, listed.split(",")) if name not in ("", "-1")]
    import torch

    return [str(index) for index in range(torch.cuda.device_count())]


@contextmanager
def claim_gpus(request: DeviceRequest) -> Iterator[list[str]]:
    """Wait until enough GPUs are free, hold them, and yield their names. With no GPU, the list is empty.

    A job's number says nothing about which GPU is free, so each has a lock, which the system frees if its holder dies.
    """
    if not (gpus := visible_gpus(request.accelerator)):
        yield []
        return
    if request.indices:
        gpus = [gpus[index] for index in request.indices if index < len(gpus)]
    if request.count > len(gpus):
        raise UserError(f"trainer.devices asks for {request.count} GPUs, and this machine has {len(gpus)} of them")
    # Slurm numbers each allocation's GPUs from 0.
    folder = cache_folder() / "gpus" / (socket.gethostname() + os.environ.get("SLURM_JOB_ID", ""))
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as held:
        taken: list[str] = []
        with FileLock(folder / "turn"):  # One job collects at a time, or two could each wait with half.
            while len(taken) < request.count:
                for gpu in gpus:
                    if gpu not in taken and len(taken) < request.count:
                        with suppress(Timeout):
                            held.enter_context(FileLock(folder / f"{gpu.replace('/', '_')}.lock", timeout=0))
                            taken.append(gpu)
                if len(taken) < request.count:
                    time.sleep(_SECONDS_BETWEEN_TRIES)
        yield taken


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def rank_from_launcher() -> RankInfo | None:
    """Return this process's place if torchrun or srun has started a process for each device, and otherwise None."""
    if under_torchrun():
        return RankInfo(*(int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")))
    if os.environ.get("SLURM_JOB_NAME") in _INTERACTIVE_JOB_NAMES:
        return None
    tasks = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))
    nodes = int(os.environ.get("SLURM_STEP_NUM_NODES", 1))
    return RankInfo(int(os.environ["SLURM_PROCID"]), tasks, tasks // nodes) if tasks > nodes else None


def ranks_on_this_node(devices: int, nodes: object, started: RankInfo | None) -> list[RankInfo]:
    """Return the ranks that this process must run: all of its node's, or the one that a launcher `started` it as."""
    if not isinstance(nodes, int) or nodes < 1:
        raise UserError(f"trainer.num_nodes={nodes} is not a positive whole number")
    if started:
        if (started.per_node, started.size) != (devices, devices * nodes):
            raise UserError(
                f"{started.size} processes were started, {started.per_node} on each node: "
                f"set trainer.devices={started.per_node} trainer.num_nodes={started.size // started.per_node}"
            )
        return [started]
    node = _node_rank(nodes) if nodes > 1 else 0
    return [RankInfo(node * devices + local, nodes * devices, devices) for local in range(devices)]


def _node_rank(nodes: int) -> int:
    """Return this node's number among the `nodes`, from Slurm's or torch's environment variables."""
    if os.environ.get("SLURM_STEP_NUM_NODES") == str(nodes):
        return int(os.environ["SLURM_NODEID"])
    knows_its_rank = os.environ.get("NODE_RANK", "") in map(str, range(nodes))
    if knows_its_rank and {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        return int(os.environ["NODE_RANK"])
    raise UserError(
        f"trainer.num_nodes={nodes} needs the command on each node: start it with torchrun, srun or "
        "hydra/launcher=slurm, or set MASTER_ADDR, MASTER_PORT and NODE_RANK"
    )
