"""A dry run's forecast against the study itself: python experiments/benchmarks/dry_run.py [SETTING ...]

Each runs in a new process, with an empty cache of features. The study is timed from where its dry run would begin, and
its peak memory is measured as in the dry run. The bundles and the report, which timings.csv lacks, share a row.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd

REST = "bundles and report"


def measure(folder: Path, settings: list[str]) -> None:
    """Runs the command here, and leaves its forecast, or else its time and peak memory, in the folder."""
    from calib_lightning.base import keep_freed_memory
    from calib_lightning.cli import main

    keep_freed_memory()
    from calib_lightning.base import PeakMemory
    from calib_lightning.studies import steps as study
    from calib_lightning.studies.dry_run import announce

    table, started = announce._table, []

    def noting_table(costs, device):
        (folder / "forecast.json").write_text(json.dumps({stage: vars(cost) for stage, cost in costs.items()}))
        return table(costs, device)

    def start(request, job, plan):
        started.extend([time.perf_counter(), PeakMemory(job.trainers.device).__enter__()])

    announce._table, study.dry_run_if_long = noting_table, start
    sys.argv[1:] = [*settings, f"out={folder / 'run'}"]
    main()
    if started:
        began, peak = started
        peak.__exit__()
        (folder / "real.json").write_text(json.dumps({"seconds": time.perf_counter() - began, "memory": peak.bytes}))


def compare(settings: list[str]) -> None:
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        folder = Path(scratch).absolute()
        for mode in ("true", "false"):
            hub = os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface"))
            environment = os.environ | {"XDG_CACHE_HOME": str(folder / mode), "HF_HOME": hub}
            command = [sys.executable, __file__, "--measure", folder, *settings, f"dry_run={mode}"]
            subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, check=True)
        forecast = pd.read_json(folder / "forecast.json", orient="index")
        real = json.loads((folder / "real.json").read_text())
        seconds = pd.read_csv(folder / "run/timings.csv").set_index("stage")["seconds"]
        disk = sum(path.stat().st_size for path in (folder / "run").rglob("*") if path.is_file())

    expected = forecast["seconds"].groupby(lambda stage: stage if stage in seconds else REST, sort=False).sum()
    seconds[REST] = real["seconds"] - seconds.sum()
    table = pd.DataFrame({"expected": expected, "real": seconds}).loc[expected.index]
    table.loc["seconds in all"] = expected.sum(), real["seconds"]
    table.loc["peak memory, MB"] = forecast["memory"].max() / 1e6, real["memory"] / 1e6
    table.loc["disk, MB"] = forecast["disk"].sum() / 1e6, disk / 1e6
    print(table.assign(ratio=table["expected"] / table["real"]).round(2))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        measure(Path(sys.argv[2]), sys.argv[3:])
    else:
        compare(sys.argv[1:])
