"""A profile of VGG16-BN's training steps with SWAGBM: the operators that take the most time.

It skips the first steps, which start libraries and capture graphs.
"""

import tempfile

from harness import DEVICE, start
from pytorch_lightning import Callback
from torch.profiler import profile, schedule
from training import tiled

from calib_lightning.callbacks import SWAGBM
from calib_lightning.methods.baseline import baseline_stage

SKIPPED, STEPS, SNAPSHOTS = (20, 50, 10) if DEVICE.type == "cuda" else (2, 4, 2)


class Step(Callback):
    def __init__(self, profiler: profile):
        self.on_train_batch_end = lambda *_: profiler.step()


def main() -> None:
    data, plan = start(__doc__), schedule(wait=SKIPPED - 1, warmup=1, active=STEPS, repeat=1)
    with tempfile.TemporaryDirectory() as folder, profile(schedule=plan) as profiler:
        job = tiled(folder, *data, "trainer.max_epochs=1", f"+trainer.limit_train_batches={SKIPPED + STEPS}")
        job.train(baseline_stage(job), lambda: [SWAGBM(start=0, batch_size=SNAPSHOTS), Step(profiler)])
    spent = "self_device_time_total" if DEVICE.type == "cuda" else "self_cpu_time_total"
    print(f"{STEPS} steps", profiler.key_averages().table(sort_by=spent, row_limit=15), sep="\n")


if __name__ == "__main__":
    main()
