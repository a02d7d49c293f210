"""Starting a job's processes on this node, and ending them all when one fails."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from calib_lightning._errors import Crash, UserError
from calib_lightning.launch.places import Place

STOPPED = 128 + signal.SIGTERM
_SECONDS_BETWEEN_LOOKS = 0.05


@dataclass(frozen=True)
class Order:
    """What a worker is given: the job's resolved config, so that it never composes or sweeps again."""

    config: Any
    hydra: Any


def run_workers(order: Order, places: list[Place], environment: dict[str, str]) -> object:
    """Returns what the task returns in the first of them."""
    defaults = {"PYTHONPATH": os.pathsep.join(sys.path)}
    if len(places) > 1:
        defaults["OMP_NUM_THREADS"] = str(max(1, _cores() // len(places)))
    if len(places) == places[0].size and sys.platform == "linux":
        defaults["GLOO_SOCKET_IFNAME"] = "lo"  # On one node, nothing need listen on the network.
    with tempfile.TemporaryDirectory(prefix="calib") as scratch, ExitStack() as running:
        folder = Path(scratch)
        (folder / "order").write_bytes(pickle.dumps((order, len(places) == places[0].size)))
        workers = {}
        for place in places:
            command = [sys.executable, "-m", "calib_lightning.launch.worker", scratch]
            variables = defaults | os.environ | environment | place.environment()
            workers[place.rank] = running.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, env=variables))
            running.callback(workers[place.rank].kill)
        while not any(statuses := [worker.poll() for worker in workers.values()]) and None in statuses:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        if any(statuses):
            raise _cause(folder, dict(zip(workers, statuses, strict=True)))
        return pickle.loads((folder / f"{places[0].rank}.outcome").read_bytes())


def _cores() -> int:
    process = psutil.Process()
    return len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count() or 1


def _cause(folder: Path, statuses: dict[int, int | None]) -> BaseException:
    """When one rank fails, the others lose their connection to it. Only the first failure says anything."""
    if {STOPPED, -signal.SIGTERM}.intersection(statuses.values()):
        return SystemExit(STOPPED)
    for rank, status in statuses.items():
        if status and not (folder / f"{rank}.outcome").exists():
            how = f"was ended by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
            why = ", as when memory runs out" * (status == -signal.SIGKILL)
            return Crash(f"the process of rank {rank} {how}{why}. The same command goes on from its last checkpoint")
    outcomes = sorted(folder.glob("*.outcome"), key=lambda path: path.stat().st_mtime_ns)
    errors = [each for path in outcomes if isinstance(each := pickle.loads(path.read_bytes()), Exception)]
    return min(errors, key=lambda error: not isinstance(error, UserError), default=Crash("a process failed as it left"))
