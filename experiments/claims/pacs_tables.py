"""Samples 1,000 images of each PACS domain, and writes a table of each domain and a table of all the others.

    python experiments/claims/pacs_tables.py PACS OUT

PACS has the layout <domain>/<class>/.
"""

import sys
from pathlib import Path

import pandas as pd

IMAGES = 1000


def main(root: Path, out: Path) -> None:
    files = sorted(root.absolute().glob("*/*/*.*"))
    images = pd.DataFrame([(path, *path.parts[-3:-1]) for path in files], columns=["path", "domain", "label"])
    sample = images.groupby("domain").sample(IMAGES, random_state=0)
    out.mkdir(parents=True, exist_ok=True)
    for domain, own in sample.groupby("domain"):
        own.to_csv(out / f"only_{domain}.csv", index=False)
        sample.drop(own.index).to_csv(out / f"without_{domain}.csv", index=False)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
