"""Starting a job's processes on this node, and ending them all when one fails."""

import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
from contextlib import ExitStack
from datetime import timedelta
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from calib_lightning import training
from calib_lightning.base import (
    SIGTERM_EXIT_STATUS,
    Crash,
    UserError,
    distributed,
    error_in_one_line,
    keep_freed_memory,
    show_messages,
)
from calib_lightning.studies import Command, Outcome
from calib_lightning.tasks.catalogue import Task
from calib_lightning.tasks.composing import as_reportable_error
from calib_lightning.tasks.devices import RankInfo, visible_gpus

# A rank may wait for hours while the first fits a posterior or waits for the folder. A dead peer shows at once anyway.
_WAITING_TIMEOUT = timedelta(days=30)
_TRAINING_STEP_TIMEOUT = timedelta(hours=6)  # In training, the others wait while the first saves what may be 16 GB.

# What a study imports only once it has to train, attack or report. The fork server does that once for all jobs.
IMPORTED_ON_DEMAND = (
    "calib_lightning.training.fitting",
    "calib_lightning.attacks.ascent",
    "calib_lightning.report.run_page",
)

_SECONDS_TO_FOLLOW = 1  # After one rank has failed, for the others to show whether they were first.


def run_workers(task: Task, command: Command, ranks: list[RankInfo], gpus: list[str]) -> Outcome | None:
    """Run the task in a process for each of the `ranks`, and return the first one's result. A failure ends them all."""
    context = _context(task, gpus)
    environment = dict(os.environ)
    if gpus:
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    with tempfile.TemporaryDirectory(prefix="calib") as scratch, ExitStack() as running:
        folder = Path(scratch)
        workers: dict[int, BaseProcess] = {}
        for info in ranks:
            worker = context.Process(
                target=_work, args=(task, command, info, environment, folder, len(ranks) == info.size)
            )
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


def _work(
    task: Task, command: Command, info: RankInfo, environment: dict[str, str], folder: Path, on_one_node: bool
) -> None:
    """Run one rank of the task, as a worker's main function. Its result or error is left in `folder`, not printed."""
    os.environ.clear()
    os.environ.update(environment | info.environment())
    keep_freed_memory()
    multiprocessing.set_start_method(None, force=True)  # Data loaders get the system's default, as in any process.
    threading.Thread(target=_end_with_parent, daemon=True).start()
    for name in ("SIGINT", "SIGUSR2"):  # The parent answers Ctrl-C, and Slurm's warning that time is up.
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    try:
        outcome = _run(task, command, info, folder if on_one_node else None)
    except Exception as error:
        outcome = as_reportable_error(error)
    partial = folder / f"{info.rank}.partial"
    partial.write_bytes(pickle.dumps(outcome))
    partial.replace(partial.with_suffix(".outcome"))
    sys.exit(1 if isinstance(outcome, Exception) else 0)


def _end_with_parent() -> None:
    """Wait for the parent process to end, and then end this one."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _run(task: Task, command: Command, info: RankInfo, meeting_place: Path | None) -> object:
    """Connect to the other ranks and run the task. On one node, the ranks meet through a file in `meeting_place`."""
    import torch
    import torch.distributed as dist

    torch.set_num_threads(distributed.threads_or(torch.get_num_threads() // info.per_node))
    if info.size == 1:
        show_messages()
        return task.run(command)

    if not meeting_place:
        training.set_slurm_master_address()
    elif sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # On one node, nothing need listen on the network.
    backend = "nccl" if visible_gpus(command.values["trainer"]["accelerator"]) and torch.cuda.is_available() else "gloo"
    rendezvous = f"file://{meeting_place / 'store'}" if meeting_place else "env://"
    try:
        dist.init_process_group(backend, rendezvous, _TRAINING_STEP_TIMEOUT, info.size, info.rank)
        distributed.join(info.rank, info.size, dist.new_group(backend="gloo", timeout=_WAITING_TIMEOUT))
    except RuntimeError as error:
        raise UserError(
            f"the ranks could not connect ({error_in_one_line(error):.300}). Where a host's name resolves to "
            "127.0.0.1, set GLOO_SOCKET_IFNAME to the network interface between the nodes, such as eth0"
        ) from error
    show_messages()
    # The others stay until the first has written the report, since a launcher may take a rank's exit for the job's.
    result = distributed.broadcast(task.run(command))
    dist.destroy_process_group()
    return result


def _context(task: Task, gpus: list[str]) -> Any:
    """Return the multiprocessing context that starts the workers: a fork server where that is safe, or else spawn.

    Forking from a server that has done the imports saves their seconds for each job and rank.
    But an import may start CUDA, which no fork survives, and Slurm's signals would kill the server and hide the cause.
    """
    if multiprocessing.get_start_method(allow_none=True) == "loky":  # joblib's, which a new process would not know.
        multiprocessing.set_start_method(None, force=True)
    if gpus or sys.platform != "linux" or "SLURM_JOB_ID" in os.environ:
        return multiprocessing.get_context("spawn")
    multiprocessing.set_forkserver_preload([task.module, *IMPORTED_ON_DEMAND])
    return multiprocessing.get_context("forkserver")


def _cause(folder: Path, statuses: dict[int, int | None]) -> BaseException:
    """Return the error that explains a failed job, from its ranks' exit statuses and the outcomes in `folder`.

    When one rank fails, the others lose their connection to it. Only the first failure says anything.
    """
    if {SIGTERM_EXIT_STATUS, -signal.SIGTERM}.intersection(statuses.values()):
        return SystemExit(SIGTERM_EXIT_STATUS)
    for rank, status in statuses.items():
        if status and not (folder / f"{rank}.outcome").exists():
            how = f"was ended by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
            was_killed = -status == getattr(signal, "SIGKILL", None)  # Windows has no SIGKILL.
            why = ", as when memory runs out" if was_killed else ""
            return Crash(f"the process of rank {rank} {how}{why}. The same command goes on from its last checkpoint")
    oldest_first = sorted(folder.glob("*.outcome"), key=lambda path: path.stat().st_mtime_ns)
    outcomes = [pickle.loads(path.read_bytes()) for path in oldest_first]
    errors = [outcome for outcome in outcomes if isinstance(outcome, Exception)]
    # The earliest UserError is chosen, or else the earliest error of any kind.
    return min(errors, key=lambda error: not isinstance(error, UserError), default=Crash("a process failed as it left"))
