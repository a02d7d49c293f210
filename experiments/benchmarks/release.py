"""The default study with ten members, its report, and attacks on SWAG, against the first release.

Each is one command of each version, on the digits. The report is made once more with its figures deleted, and once for
another risk. The attacks are PGD-10 at 8/255 on 200 images, for `swag` and `swag+temperature`. Their stage is set
against a bare forward and backward pass of the plain network for each member and step. It needs a git checkout.
"""

import io
import shutil
import statistics
import subprocess
import tarfile
import tempfile
from pathlib import Path

import pandas as pd
import torch
from harness import DEVICE, command, job_for, seconds, start

from calib_lightning.base import keep_memory
from calib_lightning.runs import RunFolder, read_timings

RELEASE, ROOT = "514bf53", Path(__file__).parents[2]
MEMBERS, STEPS, IMAGES, BATCH = 10, 10, 200, 100
ATTACK = [
    "method.predictors=swag",
    "attack=pgd",
    f"attack.pgd.steps={STEPS}",
    "attack.budgets=8/255",
    f"attack.limit={IMAGES}",
]
CONDITION = ["predictor", "shift", "severity", "attack", "epsilon", "n"]


def unpack_release(folder: Path) -> None:
    archive = subprocess.run(
        ["git", "archive", RELEASE, "calib_lightning", "conf"], cwd=ROOT, capture_output=True, check=True
    )
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extraction_filter = getattr(tarfile, "data_filter", None)
        files.extractall(folder)
    (folder / "conf").rename(folder / "calib_lightning/conf")


def measure(code: Path, run: RunFolder) -> dict[str, float]:
    def calib(*settings: str) -> float:
        return command("-m", "calib_lightning", *settings, cwd=code)

    times = {"study": calib(f"method.members={MEMBERS}", f"out={run.path}")}
    stages = {stage: work.seconds for stage, work in read_timings(run.records).items()}
    times |= {f"  {stage}": time for stage, time in stages.items()}
    times["  imports and report"] = times["study"] - sum(stages.values())
    shutil.rmtree(run.figures)
    times["report"] = calib("task=report", f"runs={run.path}")
    times["report for another risk"] = calib("task=report", f"runs={run.path}", "abstention.risk=0.1")
    calib("task=evaluate", f"run={run.path}", *ATTACK)
    return times | {"attacks on SWAG": read_timings(run.records)["attacks"].seconds - stages["attacks"]}


def bare_passes(folder: Path) -> float:
    network = job_for(folder)[1].network.eval().requires_grad_(False).to(DEVICE)
    pixels = torch.rand(BATCH, 1, 32, 32, device=DEVICE, requires_grad=True)
    one = statistics.median(seconds(lambda: torch.autograd.grad(network(pixels).sum(), pixels)) for _ in range(50))
    return one * MEMBERS * STEPS * IMAGES / BATCH


def main() -> None:
    keep_memory()  # As the command line does, so that the bare passes are no slower than they need be.
    start(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        unpack_release(folder := Path(scratch))
        old, new = RunFolder(folder / "old"), RunFolder(folder / "new")
        times = pd.DataFrame({RELEASE: measure(folder, old), "now": measure(ROOT, new)})
        bare = bare_passes(folder)
        before, after = (pd.read_csv(run.results).set_index(CONDITION)["accuracy"] for run in (old, new))
    print(times.assign(speed_up=times[RELEASE] / times["now"]).round(2))
    print("Attacks on SWAG over their bare passes:", (times.loc["attacks on SWAG"] / bare).round(2).to_dict())
    assert before.index.equals(after.index)
    gaps = (after - before).groupby(["attack", "epsilon"]).agg(["min", "max"])
    print(f"Change in accuracy, over the same {len(after)} rows:\n{gaps.round(4)}")


if __name__ == "__main__":
    main()
