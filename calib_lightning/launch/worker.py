"""One process of a job: `python -m calib_lightning.launch.worker FOLDER`, started by `workers.py` alone."""

import os
import pickle
import signal
import sys
import threading
import traceback
from datetime import timedelta
from pathlib import Path

from hydra.core.hydra_config import HydraConfig

from calib_lightning import _ranks
from calib_lightning._console import show_messages
from calib_lightning._errors import Crash, UserError, one_line
from calib_lightning.launch.devices import visible_gpus
from calib_lightning.launch.dispatch import run_task
from calib_lightning.launch.workers import Order
from calib_lightning.store.files import replacing
from calib_lightning.tasks.command_line import USERS_TO_FIX, explain

# A rank may wait for hours while the first fits a posterior or waits for the folder. A dead peer shows at once anyway.
_PATIENCE = timedelta(days=30)


def _end_with_parent() -> None:
    """Standard input is a pipe that only closes, however the parent ends."""
    os.read(0, 1)
    os._exit(1)


def _work(order: Order, rank: int, size: int, rendezvous: str) -> object:
    HydraConfig.instance().cfg = order.hydra
    if size == 1:
        return run_task(order.config)
    import torch
    from torch import distributed

    from calib_lightning.training.cluster import find_first_node

    find_first_node()
    on_gpus = torch.cuda.is_available() and visible_gpus(order.config.trainer.accelerator)
    distributed.init_process_group("nccl" if on_gpus else "gloo", rendezvous, rank=rank, world_size=size)
    _ranks.join(rank, size, distributed.new_group(backend="gloo", timeout=_PATIENCE))
    # The others stay until the first has written the report, since a launcher may take a rank's exit for the job's.
    result = _ranks.agreed(run_task(order.config))
    distributed.destroy_process_group()
    return result


def main(folder: Path) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    for name in ("SIGINT", "SIGUSR2"):  # The parent answers Ctrl-C, and Slurm's warning that time is up.
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    order, one_node = pickle.loads((folder / "order").read_bytes())
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    _ranks.join(rank, 1, None)
    show_messages()
    try:
        outcome = _work(order, rank, size, f"file://{folder / 'store'}" if one_node else "env://")
    except USERS_TO_FIX as error:
        outcome = UserError(explain(error))
    except Exception as error:
        outcome = Crash(f"{type(error).__name__}: {one_line(error)}", traceback.format_exc())
    with replacing(folder / f"{rank}.outcome") as partial:
        partial.write_bytes(pickle.dumps(outcome))
    sys.exit(isinstance(outcome, Exception))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
