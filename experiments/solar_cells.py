"""How often a cross-validated cut keeps its sensitivity: python experiments/solar_cells.py ELPV_CLONE

It draws 800 of the 2,624 solar cells 200 times, trains `+experiment=screening` on each draw, and judges the recommended
predictor's cut on the other cells. The features are computed once. It goes on from where it was stopped.
Further words are settings to try, for which --out names another table.
"""

import argparse
import logging
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from calib_lightning.analysis import fit_decisions, screening_columns
from calib_lightning.analysis.recommendation import recommend
from calib_lightning.data import stratified_order
from calib_lightning.data.folds import Folds
from calib_lightning.evaluation import clean_sets, tuning_set
from calib_lightning.runs import CLEAN, VALIDATION, RunFolder
from calib_lightning.studies.evaluating import record_predictors
from calib_lightning.studies.jobs import build_checked_job, describe_run
from calib_lightning.studies.settings import read_request
from calib_lightning.tasks.composing import compose_command

RESULTS = Path(__file__).parent / "results/solar_cells.csv"
LABELLED = 800


def write_table(clone: Path, path: Path) -> None:
    """Write the cells as a table of paths and labels. A defect probability above a half is a defect."""
    folder = clone.absolute() / "src/elpv_dataset/data"
    cells = pd.read_csv(folder / "labels.csv", sep=r"\s+", names=["path", "probability", "type"])
    labels = np.where(cells["probability"] > 0.5, "defect", "good")
    pd.DataFrame({"path": [folder / name for name in cells["path"]], "label": labels}).to_csv(path, index=False)


def with_draw(job, draw: int, folder: Path):
    """Return the job with a random 800 cells for its folds, and as its test part the others, less their near copies."""
    cells = job.splits.validation
    rows = np.random.default_rng(draw).choice(np.sort(cells.rows), LABELLED, replace=False)
    labelled = replace(cells, rows=rows[stratified_order(cells.source.labels[rows], draw)])
    others = cells.rows[~pd.Index(cells.groups).isin(labelled.groups)]
    test = replace(cells, source=replace(cells.source), rows=others)
    folds = Folds.of(labelled, job.data.folds, job.data.validation, draw)
    splits = replace(job.splits, train=folds.training, validation=labelled, test=test, test_rows=others, folds=folds)
    return replace(job, run=RunFolder(folder), splits=splits, tuning=tuning_set(labelled, "clean"))


def judge(request, job, plan) -> dict:
    """Train the folds, and return the recommended predictor's rates: out of fold, and on the test part."""
    describe_run(request, job, [])
    request.method.train(job)
    entries = request.method.entries(job)
    record_predictors(job, entries, replace(plan, test=job.splits.test, eval_sets=clean_sets(job.splits)))
    records = job.run.records
    predictor = recommend(records).predictor
    decision = fit_decisions(records, request.abstention.confidence)[predictor.name].certified
    out_of_fold, test = (
        screening_columns(decision, records.load(predictor, part), 0, None) for part in (VALIDATION, CLEAN)
    )
    rates = {name: test[name] for name in ("auroc", "sensitivity", "specificity")}
    answers = records.load(predictor, VALIDATION)
    nll = -answers.log_probs[np.arange(len(answers.labels)), answers.labels].mean()
    labelled = {"out_of_fold_auroc": out_of_fold["auroc"], "out_of_fold_nll": nll}
    return {"predictor": predictor.name, "basis": decision.basis, **labelled, **rates}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clone", type=Path, help="of github.com/zae-bayern/elpv-dataset")
    parser.add_argument("--draws", type=int, default=200)
    parser.add_argument("--out", type=Path, default=RESULTS)
    arguments, settings = parser.parse_known_args()
    logging.disable(logging.WARNING)
    done = pd.read_csv(arguments.out).to_dict("records") if arguments.out.exists() else []
    with tempfile.TemporaryDirectory() as scratch:
        write_table(arguments.clone, Path(scratch, "cells.csv"))
        words = ["+experiment=screening", "data=csv", f"data.root={scratch}/cells.csv", f"out={scratch}/all"]
        words += ["decision.sensitivity=0.95", "corruption=none", "attack=none", "+trainer.enable_progress_bar=false"]
        request, job, plan, _ = build_checked_job(read_request(compose_command(words + settings)))
        for draw in range(len(done), arguments.draws):
            with tempfile.TemporaryDirectory() as folder:
                done.append({"draw": draw} | judge(request, with_draw(job, draw, Path(folder)), plan))
            pd.DataFrame(done).to_csv(arguments.out, index=False, float_format="%.4f")
    table = pd.DataFrame(done)
    print(f"{len(table)} draws, {(table['basis'] == 'cross_validated').sum()} with a cut")
    print(f"sensitivity under 95%: {(table['sensitivity'] < 0.95).mean():.1%}")
    print(table.drop(columns="draw").describe().loc[["mean", "min", "max"]].round(3))
