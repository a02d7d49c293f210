"""Compare our corruptions with statistics of the benchmark's own generators, in all 95 cells at both sizes.

    python experiments/corruption_fidelity.py DATA [--frost FOLDER]

DATA holds `corruption_stats/{cifar_32px,imagenet_224px}.csv` and the images that they were computed on:
`cifar10/test-*.parquet` (the first 256 rows) and `imagenet200/val/` (every eighth file, 24 of them, centre 224 × 224).
"""

import argparse
import io
import sys
from pathlib import Path

import pandas as pd
import torch
from PIL import Image
from torchvision.transforms.functional import center_crop, pil_to_tensor

from calib_lightning.corruptions import corrupt

SEEDS = range(5)
STATISTICS = ["rms_change", "mean", "roughness"]
TOLERANCES = {"cifar_32px": [0.05, 0.02, 0.05], "imagenet_224px": [0.10, 0.10, 0.10]}
DRAWN_FROST_TOLERANCE = 0.15
GREY_LEVELS = 0.3  # At 32 pixels, a smaller difference in rms_change or roughness always passes.


def load_images(data: Path) -> dict[str, torch.Tensor]:
    small = pd.read_parquet(next(data.glob("cifar10/test-*.parquet")))["img"][:256]
    large = sorted(data.glob("imagenet200/val/*/*"))[::8][:24]
    return {
        "cifar_32px": torch.stack([pil_to_tensor(Image.open(io.BytesIO(row["bytes"]))) for row in small]),
        "imagenet_224px": torch.stack([pil_to_tensor(center_crop(Image.open(p).convert("RGB"), 224)) for p in large]),
    }


def statistics(clean: torch.Tensor, corrupted: torch.Tensor) -> torch.Tensor:
    pixels = corrupted.float()
    roughness = (pixels.diff(dim=2).abs().mean() + pixels.diff(dim=3).abs().mean()) / 2
    return torch.stack([(pixels - clean).square().mean().sqrt(), pixels.mean(), roughness])


def compare(size: str, images: torch.Tensor, reference: pd.DataFrame, frost: Path | None) -> pd.DataFrame:
    rows = []
    for cell in reference.itertuples():
        versions = (corrupt(images, cell.corruption, cell.severity, seed, frost_photographs=frost) for seed in SEEDS)
        ours = torch.stack([statistics(images, version) for version in versions]).mean(0).tolist()
        for name, value, tolerance in zip(STATISTICS, ours, TOLERANCES[size], strict=True):
            expected = getattr(cell, name)
            allowed = expected * (DRAWN_FROST_TOLERANCE if cell.corruption == "frost" and not frost else tolerance)
            if size == "cifar_32px" and name != "mean":
                allowed = max(allowed, GREY_LEVELS)
            rows.append((cell.corruption, cell.severity, name, expected, value, abs(value - expected) <= allowed))
    table = pd.DataFrame(rows, columns=["corruption", "severity", "statistic", "reference", "ours", "passes"])
    return table.assign(percent_off=100 * (table["ours"] / table["reference"] - 1).abs())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--frost", type=Path, help="the benchmark's photographs, in place of the drawn texture")
    arguments = parser.parse_args()
    failures = 0
    for size, images in load_images(arguments.data).items():
        table = compare(size, images, pd.read_csv(arguments.data / f"corruption_stats/{size}.csv"), arguments.frost)
        cells = table.groupby(["corruption", "severity"])["passes"].all()
        print(
            f"\n{size}: {cells.sum()} of {len(cells)} cells pass. The largest difference over severities, in percent:"
        )
        print(table.pivot_table("percent_off", "corruption", "statistic", "max", sort=False).round(1))
        if not cells.all():
            print(table[~table["passes"]].round(2).to_string(index=False))
        failures += (~cells).sum()
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
