"""Starting a job's processes on this node, and ending them all when one fails."""

import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
from contextlib import ExitStack
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from calib_lightning.base.errors import STOPPED, Crash, UserError
from calib_lightning.launch.ranks import RankInfo
from calib_lightning.launch.worker import work
from calib_lightning.tasks.invocation import Invocation

_SECONDS_TO_FOLLOW = 1  # After one rank has failed, for the others to show whether they were first.


def run_workers(job: Invocation, ranks: list[RankInfo], gpus: list[str]) -> object:
    """Returns what the task returns in the first of them."""
    context, environment = _context(job, gpus), dict(os.environ)
    if gpus:
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    with tempfile.TemporaryDirectory(prefix="calib") as scratch, ExitStack() as running:
        folder = Path(scratch)
        workers: dict[int, BaseProcess] = {}
        for info in ranks:
            worker = context.Process(target=work, args=(job, info, environment, folder, len(ranks) == info.size))
            worker.start()
            running.callback(worker.join)
            running.callback(worker.kill)
            workers[info.rank] = worker
        while alive := [worker for worker in workers.values() if worker.exitcode is None]:
            has_failed = any(worker.exitcode for worker in workers.values())
            if not wait([worker.sentinel for worker in alive], _SECONDS_TO_FOLLOW if has_failed else None):
                break
        if any(worker.exitcode for worker in workers.values()):
            raise _cause(folder, {rank: worker.exitcode for rank, worker in workers.items()})
        return pickle.loads((folder / f"{ranks[0].rank}.outcome").read_bytes())


def _context(job: Invocation, gpus: list[str]) -> Any:
    """Forking from a server that has done the imports saves their seconds for each job and rank.

    But an import may start CUDA, which no fork survives, and Slurm's signals would kill the server and hide the cause.
    """
    if multiprocessing.get_start_method(allow_none=True) == "loky":  # joblib's, which a new process would not know.
        multiprocessing.set_start_method(None, force=True)
    if gpus or sys.platform != "linux" or "SLURM_JOB_ID" in os.environ:
        return multiprocessing.get_context("spawn")
    multiprocessing.set_forkserver_preload([job.module])
    return multiprocessing.get_context("forkserver")


def _cause(folder: Path, statuses: dict[int, int | None]) -> BaseException:
    """When one rank fails, the others lose their connection to it. Only the first failure says anything."""
    if {STOPPED, -signal.SIGTERM}.intersection(statuses.values()):
        return SystemExit(STOPPED)
    for rank, status in statuses.items():
        if status and not (folder / f"{rank}.outcome").exists():
            how = f"was ended by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
            why = ", as when memory runs out" * (-status == getattr(signal, "SIGKILL", None))  # Windows has none.
            return Crash(f"the process of rank {rank} {how}{why}. The same command goes on from its last checkpoint")
    outcomes = sorted(folder.glob("*.outcome"), key=lambda path: path.stat().st_mtime_ns)
    errors = [each for path in outcomes if isinstance(each := pickle.loads(path.read_bytes()), Exception)]
    return min(errors, key=lambda error: not isinstance(error, UserError), default=Crash("a process failed as it left"))
