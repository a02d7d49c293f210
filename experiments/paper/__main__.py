"""Regenerate the tables and figures of both papers. `make paper` calls this, and docs/papers.md explains it."""

import argparse
import shlex
import signal
import sys
from fnmatch import fnmatchcase
from pathlib import Path

from calib_lightning.base import UserError, log, show_messages
from experiments.paper.scales import SCALES
from experiments.paper.sweep import Job, Sweep

STEPS = ("runs", "saliency", "timings", "page")
DATA_SETS = ("cifar10", "cifar100", "mnist", "imagenet")


def parse_arguments(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m experiments.paper", description=__doc__)
    parser.add_argument("--scale", choices=SCALES, default="small")
    parser.add_argument("--out", type=Path, help="by default outputs/paper/SCALE")
    parser.add_argument("--steps", nargs="+", choices=[*STEPS, "dry_run"], default=STEPS)
    parser.add_argument("--jobs", nargs="+", default=["*"], help="names or glob patterns")
    parser.add_argument("--seeds", nargs="+", type=int, help="by default the scale's own")
    parser.add_argument("--launcher", type=shlex.split, default=[], help="as in 'slurm hydra.launcher.partition=gpu'")
    parser.add_argument("--settings", type=shlex.split, default=[], help="for every job, as in 'trainer.devices=4'")
    for name in DATA_SETS:
        parser.add_argument(f"--{name}", type=Path, help="a copy of that data set")
    return parser.parse_args(arguments)


def choose(jobs: dict[str, Job], patterns: list[str]) -> dict[str, Job]:
    """Return the jobs whose names match any of the glob patterns."""
    return {name: job for name, job in jobs.items() if any(fnmatchcase(name, pattern) for pattern in patterns)}


def carry_out(options: argparse.Namespace) -> bool:
    """Take the chosen steps, and tell whether every job succeeded. The page shows whatever there is."""
    scale = SCALES[options.scale]
    sweep = Sweep(
        scale,
        out=(options.out or Path("outputs/paper", scale.name)).expanduser().absolute(),
        roots={name: root.expanduser().absolute() for name in DATA_SETS if (root := getattr(options, name))},
        settings=options.settings,
        launcher=[f"hydra/launcher={options.launcher[0]}", *options.launcher[1:]] if options.launcher else [],
    )
    every_job = sweep.studies() | sweep.members()
    for pattern in options.jobs:
        if not choose(every_job, [pattern]):
            raise UserError(f"no job matches {pattern}: they are {', '.join(every_job)}")
    studies = choose(sweep.studies(), options.jobs)
    members = choose(sweep.members(), options.jobs)
    on_imagenet = [name for name, job in (studies | members).items() if job.data == "imagenet"]
    if on_imagenet and "imagenet" not in sweep.roots and set(options.steps) != {"page"}:
        raise UserError(f"ImageNet cannot be downloaded: give IMAGENET=, or JOBS= without {' '.join(on_imagenet)}")
    seeds = ",".join(map(str, options.seeds or scale.seeds))

    succeeded = True
    if "dry_run" in options.steps:
        succeeded &= sweep.run(studies | members, "dry_run=true")
    if "runs" in options.steps and studies:
        succeeded &= sweep.run(studies, f"seed={seeds}")
    if "saliency" in options.steps and f"{scale.vit_imagenet.folder}_ensemble" in studies:
        succeeded &= sweep.explain()
    if "timings" in options.steps:
        from experiments.paper.timings import measure_missing

        for timing in scale.timings:
            if timing.folder in members:
                succeeded &= measure_missing(sweep, timing)
    if "page" in options.steps:
        from experiments.paper.page import write_page

        write_page(sweep)
    return succeeded


def main(arguments: list[str] | None = None) -> int:
    """Return the exit status: 1 if a job failed, and 2 for bad input."""
    show_messages()
    try:
        return 0 if carry_out(parse_arguments(arguments)) else 1
    except UserError as error:
        log.error("%s", error)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


if __name__ == "__main__":
    sys.exit(main())
