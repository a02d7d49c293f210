"""What whole commands spend beside the network: each against `import torch`, an earlier release or its bare work.

    python experiments/benchmarks/commands.py [--rows mistakes predict ...]

Every figure is CPU time, user and system, of a command and all its processes, with one thread and in float32. T is that
of `python -c "import torch"`, taken in turns with the command; such short ones give the median of five ratios. Release
0.1 comes from this repository's history. The photographs are made up, since no time here depends on what they show.
The probe's backbone, DINOv2-S, is downloaded. It needs Linux, to account for processes that outlive their parent.
"""

import argparse
import ctypes
import io
import os
import platform
import resource
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from harness import job_for
from huggingface_hub.constants import HF_HOME
from PIL import Image
from torch.nn import functional

from calib_lightning.base import keep_freed_memory
from calib_lightning.runs import RunFolder, read_timings
from calib_lightning.studies.plan import PASSES_TO_SCORE

CHECKOUT = Path(__file__).absolute().parents[2]
EARLIER_COMMIT = "79c4753"
FLOAT32 = ["trainer.precision=32-true", "trainer.accelerator=cpu"]
CLEAN_ONLY = ["corruption=none", "attack=none"]
SMALL_JOB = [
    *FLOAT32,
    *CLEAN_ONLY,
    "method=sgd",
    "trainer.max_epochs=2",
    "data.limit_train=400",
    "report.figures=false",
]
REPEATS = 5
PROBE_IMAGES = 300
LARGE_IMAGES = 50
SWEEP_JOBS = 16
PR_SET_CHILD_SUBREAPER = 36


def cpu_seconds(*arguments: object, code: Path = CHECKOUT, status: int = 0) -> float:
    """Run Python with these arguments on the package in `code`, and return the CPU time of all its processes."""
    environment = os.environ | {"PYTHONPATH": str(code), "OMP_NUM_THREADS": "1", "HF_HOME": HF_HOME}
    environment |= {"XDG_CACHE_HOME": str(Path("cache", code.name).absolute())}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    process = subprocess.run([sys.executable, *map(str, arguments)], env=environment, capture_output=True, text=True)
    if process.returncode != status:
        sys.exit(process.stderr or f"{arguments} was not refused")
    with suppress(ChildProcessError):  # A fork server ends only after its parent.
        while True:
            os.wait()
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def calib(*settings: object, code: Path = CHECKOUT, status: int = 0) -> float:
    return cpu_seconds("-m", "calib_lightning", *settings, code=code, status=status)


def in_units_of_torch(*settings: object, status: int = 0) -> str:
    pairs = [(calib(*settings, status=status), cpu_seconds("-c", "import torch")) for _ in range(REPEATS)]
    seconds, units = map(statistics.median, zip(*pairs, strict=True))
    return f"{statistics.median(ours / unit for ours, unit in pairs):.2f} T ({seconds:.1f} s; T is {units:.1f} s)"


def against_earlier(ours: float, earlier: float) -> str:
    return f"{earlier / ours:.2f}× as fast ({ours:.1f} s against {earlier:.1f} s)"


def over(whole: float, bare: float) -> str:
    return f"{whole / bare:.2f}× its bare work ({whole:.1f} s against {bare:.1f} s)"


@cache
def releases() -> tuple[Path, Path]:
    """Return the folders of today's package and of the earlier release, each with its bytecode and font list made."""
    command = ["git", "-C", str(CHECKOUT), "archive", EARLIER_COMMIT, "calib_lightning", "conf"]
    with tarfile.open(fileobj=io.BytesIO(subprocess.run(command, capture_output=True, check=True).stdout)) as archive:
        archive.extractall(earlier := Path(EARLIER_COMMIT).absolute(), filter="data")
    for code in (CHECKOUT, earlier):
        cpu_seconds("-m", "compileall", "-q", code / "calib_lightning", code=code)
        cpu_seconds("-c", "import matplotlib.font_manager", code=code)
    return CHECKOUT, earlier


def make_photograph(seed: int, width: int, height: int) -> Image.Image:
    """Return coloured blotches with a sensor's noise, which take about as many bytes as a photograph does."""
    generator = np.random.default_rng(seed)
    blotches = generator.integers(30, 220, (height // 24, width // 24, 3), np.uint8)
    smooth = np.asarray(Image.fromarray(blotches).resize((width, height), Image.Resampling.BICUBIC))
    return Image.fromarray(smooth.clip(0, 245) + generator.integers(10, size=(height, width, 1), dtype=np.uint8))


@cache
def class_folders() -> Path:
    for row in range(PROBE_IMAGES):
        (path := Path("photographs", f"class{row % 4}", f"{row}.jpg")).parent.mkdir(parents=True, exist_ok=True)
        make_photograph(row, 320, 240).save(path, quality=90)
    return Path("photographs").absolute()


@cache
def cnn_bundle(code: Path) -> str:
    """Train the default CNN briefly on photographs with this release, and return the setting for its bundle."""
    calib(*SMALL_JOB, "data=folder", f"data.root={class_folders()}", f"out=cnn/{code.name}", code=code)
    return f"bundle=cnn/{code.name}/bundles/sgd"


def mistakes() -> Iterator[str]:
    yield f"A mistake in data.*: {in_units_of_torch('data.validation=2', status=2)}"
    yield f"A mistake in optimizer.*: {in_units_of_torch('optimizer.lr=-1', status=2)}"
    yield f"A mistake in method.*: {in_units_of_torch('method.rank=-1', status=2)}"
    paths = [*class_folders().glob("*/*.jpg"), class_folders() / "class0/missing.jpg"]
    pd.DataFrame({"path": paths, "label": [path.parent.name for path in paths]}).to_csv("table.csv", index=False)
    yield f"A mistake in a table: {in_units_of_torch('data=csv', 'data.root=table.csv', status=2)}"


def predict() -> Iterator[str]:
    Path("four").mkdir()
    for row in range(4):
        make_photograph(row, 320, 240).save(f"four/{row}.jpg")
    yield f"task=predict on four images: {in_units_of_torch('task=predict', cnn_bundle(CHECKOUT), 'input=four')}"


def large() -> Iterator[str]:
    Path("large").mkdir()
    make_photograph(0, 6000, 4000).save("large/0.jpg", quality=90)
    for row in range(1, LARGE_IMAGES):
        Path(f"large/{row}.jpg").hardlink_to("large/0.jpg")
    one, many = (
        np.array([calib("task=predict", cnn_bundle(code), f"input={images}", code=code) for code in releases()])
        for images in ("large/0.jpg", "large")
    )
    megabytes = Path("large/0.jpg").stat().st_size / 1e6
    yield f"task=predict on {LARGE_IMAGES} JPEGs of 24 megapixels and {megabytes:.1f} MB: {against_earlier(*many)}"
    yield f"    all but the first of them: {against_earlier(*many - one)}"


def probe() -> Iterator[str]:
    settings = ["+experiment=probe", f"data.root={class_folders()}", *FLOAT32, *CLEAN_ONLY]
    times = []
    for code in releases():
        calib(*settings, "report.figures=false", f"out=probe/{code.name}/first", code=code)
        times.append(calib(*settings, "seed=1", f"out=probe/{code.name}/second", code=code))
    yield f"A probe on {PROBE_IMAGES} photographs whose features are cached: {against_earlier(*times)}"


def demo() -> Iterator[str]:
    times = [calib("+experiment=demo", *FLOAT32, f"out=demo/{code.name}", code=code) for code in releases()]
    yield f"+experiment=demo: {against_earlier(*times)}"
    yield f"The demo, typed again: {in_units_of_torch('+experiment=demo', *FLOAT32, f'out=demo/{CHECKOUT.name}')}"


def seconds_per_image(work: Callable[[torch.Tensor], object], pixels: torch.Tensor) -> float:
    work(pixels)
    began = time.process_time()
    for _ in range(40):
        work(pixels)
    return (time.process_time() - began) / (40 * len(pixels))


def default() -> Iterator[str]:
    """The bare passes are as many as timings.csv counts, at the rates of a plain loop before and after the study."""
    request, job = job_for(Path("default"), *FLOAT32)
    network = job.network
    pixels = torch.rand(128, *job.splits.test.preprocessing.shape)

    def loss(batch: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(network(batch), torch.zeros(len(batch), dtype=torch.long))

    def rates() -> list[float]:
        """Return the seconds of a forward pass, of one with the pixels' gradient, and of a training step's passes."""
        network.eval().requires_grad_(False)
        forward = seconds_per_image(network, pixels)
        attack = seconds_per_image(lambda batch: loss(batch.clone().requires_grad_()).backward(), pixels[:100])
        network.train().requires_grad_(True)
        return [forward, attack, seconds_per_image(lambda batch: loss(batch).backward(), pixels[: job.data.batch_size])]

    rates_before = rates()
    whole = calib(*FLOAT32, "out=default")
    records = RunFolder(Path("default")).records
    work = read_timings(records)
    epochs = sum(map(len, records.read("training").values()))
    trained = epochs * job.batches_per_epoch * job.data.batch_size
    steps = [planned.attack.iterations for planned in request.attack.chosen(1)]
    attacked = work["attacks"].images * sum(steps) / (sum(steps) + PASSES_TO_SCORE * len(steps))
    forward = sum(stage.images for stage in work.values()) - attacked - trained
    bare = np.dot([forward, attacked, trained], np.mean([rates_before, rates()], axis=0))
    yield f"The default study: {over(whole, bare)}"
    yield f"The default study, typed again: {in_units_of_torch(*FLOAT32, 'out=default')}"


def sweep() -> Iterator[str]:
    """One job's imports plus the jobs' own work is one process that calls `study` for each."""
    loop = "import sys, calib_lightning\nfor seed in range({}): calib_lightning.study(*sys.argv[1:], f'seed={{seed}}')"
    alone = cpu_seconds("-c", loop.format(SWEEP_JOBS), *SMALL_JOB)
    swept = calib("-m", *SMALL_JOB, f"seed=range({SWEEP_JOBS})", "out=sweep")
    yield f"A sweep of {SWEEP_JOBS} small jobs: {over(swept, alone)}"


ROWS = {row.__name__: row for row in (mistakes, predict, large, probe, demo, default, sweep)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    names = parser.parse_args().rows
    if sys.platform != "linux":
        print("The times of whole commands are measured only on Linux.")
        return
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)  # Orphans then become ours to wait for, and count.
    keep_freed_memory()
    torch.set_num_threads(1)
    print(f"\n{__doc__.splitlines()[0]}\n{platform.machine()}, torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        releases()
        for name in names:
            for line in ROWS[name]():
                print(line, flush=True)


if __name__ == "__main__":
    main()
