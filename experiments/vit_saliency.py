"""PGD and the saliency figure on the pretrained ViT-B/16 as it is, with ImageNet images in WordNet-id folders.

python experiments/vit_saliency.py IMAGES OUT.png
"""

import argparse
from pathlib import Path

import torch
from timm.data import ImageNetInfo

from calib_lightning.data import Preprocessing, order_for_testing, to_unit
from calib_lightning.data.folders import FolderLayout, read_folders
from calib_lightning.evaluation import ExplainSettings, compute_saliency
from calib_lightning.models.catalogue import Vit
from calib_lightning.predictors import Predictor
from calib_lightning.report.figures import figure_style
from calib_lightning.report.saliency import saliency_figure

SETTINGS = ExplainSettings(predictor=None, images=5, layer=None, budget=2 / 255, steps=10)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("images", type=Path)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()

    imagenet, source = ImageNetInfo(), next(iter(read_folders(arguments.images, FolderLayout()).values()))
    model = Vit(kind="vit", image_size=224, weights="google/vit-base-patch16-224", pretrained=True)
    preprocessing, rows = (
        Preprocessing(3, 224, 224, model.input_spec().crop),
        order_for_testing(source, 0)[: SETTINGS.images],
    )
    pixels = to_unit(torch.stack([preprocessing.read(source, row) for row in rows]))
    labels = torch.tensor([imagenet.label_names().index(source.classes[label]) for label in source.labels[rows]])

    arrays = compute_saliency(Predictor([model.network(1000, [], [])]), pixels, labels, SETTINGS)
    clean, attacked = (arrays["predicted"] == arrays["labels"]).sum(1)
    print(f"Of {len(rows)} images, {clean} are right when clean and {attacked} under PGD")
    with figure_style():
        saliency_figure(arrays, imagenet.label_descriptions()).savefig(arguments.out)


if __name__ == "__main__":
    main()
