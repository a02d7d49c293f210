"""One process of a job."""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
from datetime import timedelta
from pathlib import Path

from calib_lightning.base.errors import UserError, one_line
from calib_lightning.launch.allocator import keep_memory
from calib_lightning.launch.devices import visible_gpus
from calib_lightning.launch.ranks import RankInfo
from calib_lightning.runtime import distributed
from calib_lightning.runtime.console import show_messages
from calib_lightning.tasks.command_line import reportable
from calib_lightning.tasks.invocation import Invocation

# A rank may wait for hours while the first fits a posterior or waits for the folder. A dead peer shows at once anyway.
_PATIENCE = timedelta(days=30)
_STEP_PATIENCE = timedelta(hours=6)  # In training, the others wait while the first saves what may be 16 GB.


def work(job: Invocation, info: RankInfo, environment: dict[str, str], folder: Path, on_one_node: bool) -> None:
    """It prints no error, but leaves it or the result in `folder`."""
    os.environ.clear()
    os.environ.update(environment | info.environment())
    keep_memory()
    multiprocessing.set_start_method(None, force=True)  # Data loaders get the system's default, as in any process.
    threading.Thread(target=_end_with_parent, daemon=True).start()
    for name in ("SIGINT", "SIGUSR2"):  # The parent answers Ctrl-C, and Slurm's warning that time is up.
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    try:
        outcome = _run(job, info, folder if on_one_node else None)
    except Exception as error:
        outcome = reportable(error)
    (partial := folder / f"{info.rank}.partial").write_bytes(pickle.dumps(outcome))
    partial.replace(partial.with_suffix(".outcome"))
    sys.exit(1 if isinstance(outcome, Exception) else 0)


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _run(job: Invocation, info: RankInfo, meeting_place: Path | None) -> object:
    import torch
    import torch.distributed as dist

    from calib_lightning.training.cluster import find_first_node

    torch.set_num_threads(distributed.threads_or(torch.get_num_threads() // info.per_node))
    if info.size == 1:
        show_messages()
        return job.run()

    if not meeting_place:
        find_first_node()
    elif sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # On one node, nothing need listen on the network.
    backend = "nccl" if visible_gpus(job.config.trainer.accelerator) and torch.cuda.is_available() else "gloo"
    rendezvous = f"file://{meeting_place / 'store'}" if meeting_place else "env://"
    try:
        dist.init_process_group(backend, rendezvous, _STEP_PATIENCE, info.size, info.rank)
        distributed.join(info.rank, info.size, dist.new_group(backend="gloo", timeout=_PATIENCE))
    except RuntimeError as error:
        raise UserError(
            f"the ranks could not connect ({one_line(error):.300}). Where a host's name resolves to 127.0.0.1, set "
            "GLOO_SOCKET_IFNAME to the network interface between the nodes, such as eth0"
        ) from error
    show_messages()
    # The others stay until the first has written the report, since a launcher may take a rank's exit for the job's.
    result = distributed.broadcast(job.run())
    dist.destroy_process_group()
    return result
