"""The whole job against torch-uncertainty: train with SWAG, draw, refresh BatchNorm, evaluate clean and corrupted.

The default CNN, 5,100 training images, 20 epochs, 10 members, and 500 test images under 15 corruptions × 5 severities.
Each side is one command, timed from its start to its end. Ours also saves checkpoints, records and a bundle, and writes
a report with bootstrap intervals. The evaluation is the corrupted part, with its metrics but without intervals.
"""

import json
import tempfile
from functools import partial
from pathlib import Path

import pandas as pd
import torch
from harness import PEER_WORKERS, PRECISIONS, command, job_for, seconds, start

from calib_lightning.analysis import clean_rows, results_table
from calib_lightning.runs import RunFolder, read_timings

JOB = ["method=swag", "method.predictors=[swag]", "method.calibrators=[]", "method.members=10", "trainer.max_epochs=20"]
JOB += ["data.limit_test=500", "corruption=common", "attack=none"]


def peer(folder: Path, overrides: list[str]) -> dict[str, float]:
    request, job = job_for(folder, *overrides, "trainer.accelerator=cpu")
    parts = {name: getattr(job.splits, name) for name in ("train", "validation", "test")}
    schedule = request.method._collection_stage(job).schedule
    torch.save(
        {name: (images.resident, torch.from_numpy(images.labels)) for name, images in parts.items()}
        | {"mean": job.network.mean.flatten(), "std": job.network.std.flatten(), "widths": request.model.widths}
        | {"rates": [schedule.rate(request.optimizer.lr, epoch + 0.5) for epoch in range(request.trainer.max_epochs)]}
        | {"members": request.method.members, "workers": PEER_WORKERS, "seed": request.seed},
        folder / "job.pt",
    )
    whole = command(Path(__file__).with_name("peer_study.py"), folder)
    return json.loads((folder / "peer.json").read_text()) | {"whole": whole}


def main() -> None:
    overrides = [*start(__doc__), *JOB]
    with tempfile.TemporaryDirectory() as scratch:
        theirs = peer(Path(scratch), overrides)
        assert theirs["conditions"] == 75
        print(
            "torch-uncertainty: {whole:.1f} s, evaluation {evaluation:.1f} s, NLL {nll:.3f}".format(**theirs),
            flush=True,
        )
        for precision in PRECISIONS:
            run = RunFolder(Path(scratch) / precision)
            whole = command("-m", "calib_lightning", *overrides, f"trainer.precision={precision}", f"out={run.path}")
            stages = {stage: work.seconds for stage, work in read_timings(run.records).items()}
            evaluation = stages["corruptions"] + seconds(partial(results_table, run.records, 0, {}))
            print(
                f"{precision}: {whole:.1f} s, {theirs['whole'] / whole:.2f}×; "
                f"evaluation {evaluation:.1f} s, {theirs['evaluation'] / evaluation:.2f}×; "
                f"NLL {clean_rows(pd.read_csv(run.results))['nll'].item():.3f}"
            )
            stages["imports, data and report"] = whole - sum(stages.values())
            print("    " + ", ".join(f"{stage} {time:.1f} s" for stage, time in stages.items()), flush=True)


if __name__ == "__main__":
    main()
