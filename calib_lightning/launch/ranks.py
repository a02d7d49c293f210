"""Which ranks of a job this process has to start."""

import os
from dataclasses import dataclass

from calib_lightning.base.errors import UserError

_INTERACTIVE = ("bash", "zsh", "sh", "interactive")  # Job names. `srun -n4 --pty bash` starts one shell, not four.


@dataclass(frozen=True)
class RankInfo:
    rank: int
    size: int
    per_node: int

    def environment(self) -> dict[str, str]:
        """As torchrun sets it."""
        node, local = divmod(self.rank, self.per_node)
        values = {"RANK": self.rank, "WORLD_SIZE": self.size, "LOCAL_RANK": local, "GROUP_RANK": node}
        return {name: str(value) for name, value in values.items()}


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def started_by_a_launcher() -> RankInfo | None:
    """This process's place, if torchrun or srun has started one for each device."""
    if under_torchrun():
        return RankInfo(*(int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")))
    if os.environ.get("SLURM_JOB_NAME") in _INTERACTIVE:
        return None
    tasks, nodes = (int(os.environ.get(f"SLURM_STEP_NUM_{name}", 1)) for name in ("TASKS", "NODES"))
    return RankInfo(int(os.environ["SLURM_PROCID"]), tasks, tasks // nodes) if tasks > nodes else None


def on_this_node(devices: int, nodes: object, started: RankInfo | None) -> list[RankInfo]:
    if not isinstance(nodes, int) or nodes < 1:
        raise UserError(f"trainer.num_nodes={nodes} is not a positive whole number")
    if started:
        if (started.per_node, started.size) != (devices, devices * nodes):
            raise UserError(
                f"{started.size} processes were started, {started.per_node} on each node: "
                f"set trainer.devices={started.per_node} trainer.num_nodes={started.size // started.per_node}"
            )
        return [started]
    node = _node(nodes) if nodes > 1 else 0
    return [RankInfo(node * devices + local, nodes * devices, devices) for local in range(devices)]


def _node(nodes: int) -> int:
    if os.environ.get("SLURM_STEP_NUM_NODES") == str(nodes):
        return int(os.environ["SLURM_NODEID"])
    knows_its_rank = os.environ.get("NODE_RANK", "") in map(str, range(nodes))
    if knows_its_rank and {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        return int(os.environ["NODE_RANK"])
    raise UserError(
        f"trainer.num_nodes={nodes} needs the command on each node: start it with torchrun, srun or "
        "hydra/launcher=slurm, or set MASTER_ADDR, MASTER_PORT and NODE_RANK"
    )
