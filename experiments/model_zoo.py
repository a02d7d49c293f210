"""One small model of each of many families, with random weights, through all that a stranger's model goes through.

    python experiments/model_zoo.py

Each starts from a weights file for 1,000 classes, trains on a few digits under SWAG, is attacked, and has its
bundle loaded. Last-layer Laplace is then fitted to its head. It writes results/model_zoo.csv.
"""

import logging
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pandas as pd
import timm
import torch
import torchvision

from calib_lightning import load
from calib_lightning.cli import main
from calib_lightning.posteriors import fit_curvature
from calib_lightning.runs import RunFolder

TIMM = [
    "resnet10t",
    "resnetv2_18",
    "levit_128s",
    "dpn48b",
    "deit_tiny_distilled_patch16_224",
    "vit_tiny_patch16_224",
    "convnext_atto",
    "tinynet_e",
    "mobilenetv3_small_050",
    "ghostnet_050",
    "regnetx_002",
    "densenet121",
    "dla46_c",
    "repvit_m0_9",
    "efficientformerv2_s0",
    "efficientvit_m0",
    "mobilevit_xxs",
    "edgenext_xx_small",
    "poolformer_s12",
    "pit_ti_distilled_224",
    "xcit_nano_12_p16_224",
    "pvt_v2_b0",
    "mixer_s32_224",
    "hrnet_w18_small",
    "rexnet_100",
    "mobileone_s0",
    "fastvit_t8",
    "swin_tiny_patch4_window7_224",
    "tiny_vit_5m_224",
    "nf_regnet_b0",
    "crossvit_tiny_240",
    "coat_lite_tiny",
    "inception_next_atto",
    "hgnetv2_b0",
    "starnet_s050",
    "mambaout_femto",
]
TORCHVISION = [
    "alexnet",
    "convnext_tiny",
    "densenet121",
    "efficientnet_b0",
    "googlenet",
    "inception_v3",
    "maxvit_t",
    "mnasnet0_5",
    "mobilenet_v2",
    "mobilenet_v3_small",
    "regnet_y_400mf",
    "resnet18",
    "shufflenet_v2_x0_5",
    "squeezenet1_1",
    "swin_t",
    "vgg11",
    "vit_b_32",
]
SIZES = {"inception_v3": 299, "maxvit_t": 224, "vit_b_32": 224}  # The others of torchvision take any.
STUDY = [
    "data.limit_train=20",
    "data.limit_test=4",
    "data.batch_size=5",
    "data.holdout=0",
    "trainer.max_epochs=2",
    "trainer.precision=32-true",
    "+trainer.limit_train_batches=1",
    "optimizer.lr=1e-4",
    "method=swag_diag",
    "method.start=0",
    "method.members=2",
    "method.batchnorm_images=5",
    "method.calibrators=[]",
    "corruption=none",
    "attack=fgsm",
    "attack.budgets=0.01",
    "report.figures=false",
    "report.resamples=0",
]


def attempt(library: str, name: str, folder: Path) -> dict[str, object]:
    if library == "timm":
        state, model = timm.create_model(name).state_dict(), ["model=timm", f"model.name={name}"]
        model += [] if timm.get_pretrained_cfg(name).fixed_input_size else ["model.image_size=64"]
    else:
        state = torchvision.models.get_model(name).state_dict()
        model = ["model=custom", f"model._target_=torchvision.models.{name}", f"model.image_size={SIZES.get(name, 64)}"]
        model += ["model.mean=[0.5,0.5,0.5]", "model.std=[0.3,0.3,0.3]"]
    torch.save(state, folder / "w.pt")
    with mock.patch.object(sys, "argv", ["calib", *model, *STUDY, f"model.weights={folder}/w.pt", f"out={folder}/run"]):
        main()
    run = RunFolder(folder / "run")
    heads, network = run.records.identity().heads, load(run.bundles / "sgd", trust_code=True).members[0]
    load(run.bundles / "swag_diag", trust_code=True)
    fit_curvature(network, [f"backbone.{head}" for head in heads], [(torch.rand(2, 1, 32, 32), torch.arange(2))], 2, 10)
    widths = {len(network.backbone.get_submodule(head).weight) for head in heads}
    doubts = [each for each in run.records.about().warnings if "split has no image" not in each]
    return {"heads": " ".join(heads), "passed": widths == {10} and not doubts}


if __name__ == "__main__":
    rows = []
    for library, name in [*(("timm", each) for each in TIMM), *(("torchvision", each) for each in TORCHVISION)]:
        if sys.argv[1:] and name not in sys.argv[1:]:
            continue
        with tempfile.TemporaryDirectory() as scratch:
            try:
                found = attempt(library, name, Path(scratch))
            except (Exception, SystemExit):
                logging.exception(name)
                found = {"heads": "", "passed": False}
        rows.append({"library": library, "model": name} | found)
        print(rows[-1], flush=True)
    if not sys.argv[1:]:
        pd.DataFrame(rows).to_csv(Path(__file__).parent / "results/model_zoo.csv", index=False)
    sys.exit(not all(row["passed"] for row in rows))
