"""The wall time of `+experiment=probe` on 600 photographs and a further test set of 200, against its backbone's.

    python experiments/benchmarks/probe.py PACS

The backbone's time is that of transformers' own model on 800 images that are ready in memory, at its best batch size.
The first command starts with an empty cache of features. The model has been downloaded before.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
import torch
import transformers
from huggingface_hub.constants import HF_HOME

from calib_lightning.base.kernels import has_bfloat16

IMAGES, FURTHER = 600, 200
ALONE = ["corruption=none", "attack=none"]
COMMANDS = {"first": ALONE, "seed": [*ALONE, "seed=1"], "method": [*ALONE, "method=swagbm"], "shifts": ["seed=2"]}


@torch.inference_mode()
def backbone_seconds() -> float:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = transformers.AutoModel.from_pretrained("facebook/dinov2-small").to(device)
    pixels = torch.rand(IMAGES + FURTHER, 3, 224, 224, device=device)

    def seconds(images: int, size: int) -> float:
        start = time.perf_counter()
        with torch.autocast(device.type, torch.bfloat16, has_bfloat16(device)):
            for batch in pixels[:images].split(size):
                model(batch).pooler_output.cpu()
        return time.perf_counter() - start

    seconds(8, 8)
    return seconds(len(pixels), min((4, 8, 16, 64), key=lambda size: seconds(64, size)))


def main(root: Path) -> None:
    files = sorted(root.absolute().glob("*/*/*.*"))
    images = pd.DataFrame([(path, *path.parts[-3:-1]) for path in files], columns=["path", "domain", "label"])
    print(f"The backbone alone: {backbone_seconds():.1f} s", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        images.query("domain == 'photo'").sample(IMAGES, random_state=0).to_csv(f"{folder}/a.csv", index=False)
        images.query("domain == 'cartoon'").sample(FURTHER, random_state=0).to_csv(f"{folder}/b.csv", index=False)
        study = [sys.executable, "-m", "calib_lightning", "+experiment=probe", "data=csv", f"data.root={folder}/a.csv"]
        for name, own in COMMANDS.items():
            command, start = [*study, f"+test_sets.b={folder}/b.csv", *own, f"out={folder}/{name}"], time.perf_counter()
            environment = os.environ | {"XDG_CACHE_HOME": folder, "HF_HOME": HF_HOME}
            subprocess.run(command, check=True, capture_output=True, env=environment)
            stages = pd.read_csv(f"{folder}/{name}/timings.csv").query("images > 0").itertuples()
            passes = "; ".join(f"{each.stage} {each.images} passes in {each.seconds:.1f} s" for each in stages)
            print(f"{' '.join(own)}: {time.perf_counter() - start:.1f} s ({passes})", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
