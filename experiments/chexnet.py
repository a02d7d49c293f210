"""CheXNet's 14 AUROCs from task=score, with intervals by patient, beside scikit-learn's and the published ones.

    python experiments/chexnet.py PRETRAINED TEST_LIST OUT

PRETRAINED is that folder of github.com/jrzech/reproduce-chexnet, with preds.csv and aucs.csv. TEST_LIST is
ChestX-ray14/labels/test_list.txt of github.com/arnoweng/CheXNet, with the NIH's labels.
"""

import subprocess
import sys
from pathlib import Path

import pandas as pd
from sklearn.metrics import roc_auc_score

if __name__ == "__main__":
    pretrained, test_list, out = map(Path, sys.argv[1:])
    predictions = pd.read_csv(pretrained / "preds.csv", index_col="Image Index")
    out.mkdir(parents=True, exist_ok=True)
    predictions.assign(patient=predictions.index.str.split("_").str[0]).to_csv(out / "by_patient.csv")
    files = [f"file={out / 'by_patient.csv'}", f"labels={test_list}", f"out={out / 'run'}"]
    command = ["task=score", *files, "score.label=column_*", "score.columns=prob_*"]
    subprocess.run([sys.executable, "-m", "calib_lightning", *command], check=True)

    names = predictions.columns.str.removeprefix("prob_")
    truth = pd.read_csv(test_list, sep=" ", header=None, index_col=0).loc[predictions.index]
    table = pd.read_csv(out / "run/results.csv", index_col="label")[["auroc", "auroc_low", "auroc_high"]]
    references = pd.DataFrame(
        {
            "scikit-learn": pd.Series(roc_auc_score(truth, predictions, average=None), names),
            "aucs.csv": pd.read_csv(pretrained / "aucs.csv", index_col="label")["auc"],
        }
    )
    references.loc["mean"] = references.mean()
    print(table.join(references).to_string(float_format="%.4f"))
    for name, reference in references.items():
        print(f"The largest difference from {name} is {(table['auroc'] - reference).abs().max():.1e}")
