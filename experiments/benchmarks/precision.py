"""What bfloat16 does to the results: the default CNN on CIFAR-10, paired by seed with the same in float32.

    python experiments/benchmarks/precision.py OUT [--seeds 10] [--workers 1] -- [overrides]

"evaluation" tests the float32 run's own weights in bfloat16, and "whole" trains in it too. OUT gets a row for each seed
in precision.csv. An interval is Student's, over seeds. Run again, it goes on where it stopped.
"""

import argparse
import logging
import multiprocessing
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import pandas as pd
from harness import job_for
from scipy import stats

from calib_lightning.analysis import results_table
from calib_lightning.evaluation import EvaluationPlan, clean_sets, corrupted_sets, record_plan

JOB = ["data=cifar10", "method.predictors=[sgd,swagbm]", "method.calibrators=[]", "method.members=10"]
JOB += ["corruption=[gaussian_noise,defocus_blur,fog]", "corruption.severities=3", "+trainer.enable_progress_bar=false"]
JOB += ["attack=pgd", "attack.pgd.steps=10", "attack.budgets=[1/255]", "attack.limit=500", "attack.batch_size=500"]
ARMS = {  # The precision of training, and of evaluation.
    "float32": ("32-true", "32-true"),
    "evaluation": ("32-true", "bf16-mixed"),
    "whole": ("bf16-mixed", "bf16-mixed"),
}
METRICS = ["accuracy", "nll", "ece"]


def measure(out: Path, overrides: list[str], seed: int) -> pd.DataFrame:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    tables = []
    for arm, (training, evaluation) in ARMS.items():
        settings = f"seed={seed}", f"trainer.precision={training}", f"speed.eval_precision={evaluation}"
        request, job = job_for(out / f"{training}-{seed}", *JOB, *overrides, *settings)
        request.method.train(job)
        entries, records = request.method.entries(job), job.run.records
        eval_sets = [clean_sets(job.splits)[0], *corrupted_sets(request.corruption, job.data, job.splits)]
        test = job.splits.test
        record_plan(
            entries,
            EvaluationPlan(test, eval_sets, request.attack.chosen(len(test)), request.attack, job.inference),
            records,
        )
        rows = results_table(records, 0, {})
        rows["images"] = rows["attack"].where(
            rows["attack"] != "none", rows["severity"].map({0: "clean", 3: "corrupted"})
        )
        tables.append(rows.groupby(["predictor", "images"])[METRICS].mean().reset_index().assign(arm=arm, seed=seed))
    return pd.concat(tables)


def differences(table: pd.DataFrame) -> pd.DataFrame:
    by_arm = table.set_index(["arm", "predictor", "images", "seed"])[METRICS]
    gaps = pd.concat({arm: by_arm.loc[arm] - by_arm.loc["float32"] for arm in list(ARMS)[1:]}).groupby(level=[0, 1, 2])
    reach = gaps.sem() * stats.t.ppf(0.975, table["seed"].nunique() - 1)
    return gaps.mean().map("{:+.4f}".format) + reach.map(" ± {:.4f}".format)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_intermixed_args()
    with ProcessPoolExecutor(options.workers, multiprocessing.get_context("spawn")) as pool:
        table = pd.concat(pool.map(partial(measure, options.out, options.overrides), range(options.seeds)))
    table.to_csv(options.out / "precision.csv", index=False, float_format="%.6g")
    print(differences(table).to_string())


if __name__ == "__main__":
    main()
