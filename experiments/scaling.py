"""The scaling study of Pautsch et al.: an ensemble's training time against members and workers, and evidential's.

    python experiments/scaling.py OUT --members 4 8 16 --workers 1 2 4 -- data=mnist model=mnist_cnn

A member is one job of a sweep, and a worker is a GPU or, with none, one thread. Run it again and it measures only the
rows that OUT/scaling.csv lacks.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from itertools import product
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from calib_lightning.report.figures import figure_style
from calib_lightning.report.style import Styles
from calib_lightning.runs import PredictorInfo, find_runs, read_timings


def measure(folder: Path, method: str, members: int, workers: int, overrides: list[str]) -> dict[str, float]:
    shutil.rmtree(folder, ignore_errors=True)  # What an interrupted attempt has trained would go untimed.
    command = [sys.executable, "-m", "calib_lightning", "-m", "task=train", f"method={method}", *overrides]
    command += [f"seed=range({members})", f"out={folder}", "hydra/launcher=joblib", f"hydra.launcher.n_jobs={workers}"]
    began = time.perf_counter()
    subprocess.run(command, env={"OMP_NUM_THREADS": "1"} | os.environ, check=True)
    seconds = time.perf_counter() - began
    stages = [work for run in find_runs(folder) for work in read_timings(run.records).values()]
    return {
        "seconds": seconds,
        "training_seconds": sum(work.seconds for work in stages),
        "parameters_per_second": sum(work.parameter_images for work in stages) / seconds,
    }


def draw(table: pd.DataFrame, path: Path) -> None:
    figure = Figure(figsize=(9, 3.2))
    panels = {"seconds": "Seconds, start-up included", "parameters_per_second": "Parameters a second"}
    for axes, (column, title) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        for (method, members), rows in table.sort_values("workers").groupby(["method", "members"]):
            look = Styles({method: PredictorInfo(method, "")}).look
            style, label = ({"marker": "o"}, f"{members} members") if method == "sgd" else (look(method), method)
            axes.plot(rows["workers"], rows[column], label=label, **style)
        axes.set(xlabel="Workers", ylabel=title, xticks=table["workers"].unique(), ylim=(0, None))
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=5)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--members", type=int, nargs="+", default=[4, 8, 16])
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2, 4])
    options = parser.parse_intermixed_args()

    path = options.out / "scaling.csv"
    rows = pd.read_csv(path).to_dict("records") if path.exists() else []
    ensembles = product(["sgd"], options.members, options.workers)
    for method, members, workers in [*ensembles, ("evidential", 1, 1), ("binary_evidential", 1, 1)]:
        cell = {"method": method, "members": members, "workers": workers}
        if not any(cell.items() <= row.items() for row in rows):
            folder = options.out / f"scaling-{method}-{members}-{workers}"
            rows.append(cell | measure(folder, method, members, workers, options.overrides))
            pd.DataFrame(rows).to_csv(path, index=False, float_format="%.4g")
    print(pd.DataFrame(rows).to_string(index=False))
    with figure_style():
        draw(pd.DataFrame(rows), options.out / "scaling.png")


if __name__ == "__main__":
    main()
