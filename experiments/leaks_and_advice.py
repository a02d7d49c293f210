"""`+experiment=probe` on real, untidy sets: python experiments/leaks_and_advice.py MRI XRAYS PHOTOGRAPHS OUT

MRI is the brain tumour set of Bhuvaji et al., with its leak and without. XRAYS is the set of Cohen et al. 2020, as
COVID or not, from a table with its own column of patients, less any file that is missing or is listed twice.
PHOTOGRAPHS is that domain of PACS. Corruptions and attacks are left out, and all else has its default.
"""

import json
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd


def xray_table(root: Path, table: Path) -> Path:
    rows = pd.read_csv(root / "metadata.csv", encoding="latin-1").query("modality == 'X-ray' and folder == 'images'")
    rows["path"] = [root / "images" / name for name in rows["filename"]]
    rows["label"] = rows["finding"].str.contains("COVID").map({True: "covid", False: "other"})
    rows[["path", "label", "patientid"]].drop_duplicates("path", keep=False).to_csv(table, index=False)
    return table


if __name__ == "__main__":
    mri, xrays, photographs, out = (Path(each).absolute() for each in sys.argv[1:])
    out.mkdir(parents=True, exist_ok=True)
    studies = {
        "mri": [f"data.root={mri}"],
        "mri_with_its_leak": [f"data.root={mri}", "data.duplicates=keep"],
        "xrays": ["data=csv", f"data.root={xray_table(xrays, out / 'xrays.csv')}", "data.skip_damaged=true"],
        "photographs": [f"data.root={photographs}"],
    }
    for name, settings in studies.items():
        command, began = [sys.executable, "-m", "calib_lightning", "+experiment=probe", *settings], time.perf_counter()
        subprocess.run([*command, "corruption=none", "attack=none", f"out={out / name}"], check=True)
        summary = json.loads((out / name / "summary.json").read_text())
        found = {key: summary[key] for key in ("advice", "clean", "constant", "abstention")}
        print(f"{name}, in {time.perf_counter() - began:.0f} s: {found}", flush=True)
