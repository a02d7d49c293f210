"""Each task once, on one small run. Python's calls give what the command line does."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import CLASSES, SWAGBM, write_table
from PIL import Image

from calib_lightning import Bundle, Results, UserError, load, save, study
from calib_lightning.tasks.catalogue import TASKS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # Of the temperatures and thresholds of tiny models.

QUIET = ["report.resamples=0", "report.figures=false"]
SETTINGS = [each for each in SWAGBM if "limit" not in each] + ["method.predictors=[sgd,swagbm]", "abstention.risk=0.2"]


@pytest.fixture(scope="module")
def home(tmp_path_factory, calib):
    folder = tmp_path_factory.mktemp("tasks")
    write_table(folder / "data", 300)
    write_table(folder / "site", 150, seed=1, noise=75)
    calib(*SETTINGS, *QUIET, "data=csv", f"data.root={folder / 'data/labels.csv'}", f"out={folder / 'run'}")
    return folder


@pytest.fixture(scope="module")
def bundle(home):
    return Results(home / "run").bundle("sgd+temperature")


def test_every_task(calib, home, capsys):
    shutil.copytree(home / "run", "run")
    data, given = ["data=csv", f"data.root={home / 'data/labels.csv'}"], "bundle=run/bundles/swagbm"
    commands = {
        "train": ([*SETTINGS, *data, "seed=1", "out=other"], "other/checkpoints"),
        "study": (["run=other", *QUIET], "other/results.csv"),
        "evaluate": (["run=run", "corruption=fog", "corruption.severities=1", *QUIET], "run/corruptions.csv"),
        "explain": (["run=run", "explain.steps=1", *QUIET], "run/records/*/saliency*"),
        "distill": (["run=run", "distill.epochs=1", *QUIET], "run/bundles/*distill*"),
        "ensemble": (
            ["runs=[run,other]", "members=2", "corruption=none", "attack=none", "out=both", *QUIET],
            "both/*.csv",
        ),
        "report": (["runs=[run,other]", "out=compared", *QUIET], "compared/comparison.csv"),
        "export": ([given, "out=alone"], "alone/bundle.json"),
        "predict": ([given, f"input={home / 'site/images'}", "out=labels"], "labels/predictions.csv"),
        "score": (["file=labels/predictions.csv", "labels=truth.csv", "out=scored", *QUIET], "scored/results.csv"),
        "monitor": ([given, f"input={home / 'site/images'}", "out=watch", *QUIET], "watch/monitor.json"),
        "calibrate": ([given, f"input={home / 'site/labels.csv'}", "out=there"], "there/bundle.json"),
        "dashboard": (["logger=wandb", "out=board"], "board/dashboard.json"),
        "cache": ([], "."),
    }
    assert commands.keys() == TASKS.keys()
    truth = pd.read_csv(home / "site/labels.csv")[["path", "label"]]
    truth.assign(path=f"{home}/site/" + truth.path).to_csv("truth.csv", index=False)
    for task, (settings, written) in commands.items():
        calib(f"task={task}", *settings)
        assert written == "." or list(Path().glob(written)), task
    assert "task=cache clear=true" in capsys.readouterr().out


def test_study_is_the_command_line(home):
    results = study(*SETTINGS, *QUIET, "data=csv", f"data.root={home / 'data/labels.csv'}", out="é = 1")
    pd.testing.assert_frame_equal(results.table, pd.read_csv(home / "run/results.csv"))
    assert results.verdict["sentences"] == Results(home / "run").verdict["sentences"] and results.ood is None
    assert results.bundle().manifest.name == results.verdict["predictor"]
    assert results.verdict["sentences"][0][:20] in results._repr_html_() and "swagbm" in repr(results)
    with pytest.raises(UserError, match=r"has no bundle 'swa': it has 'sgd'"):
        results.bundle("swa")


def test_a_bundle_in_a_sent_run_runs_no_code_unasked(home):
    manifest = Path(shutil.copytree(home / "run", "sent"), "bundles/sgd/bundle.json")
    document = json.loads(manifest.read_bytes())
    code = {"kind": "custom", "_target_": "os.mkdir", "path": "built", "image_size": None, "mean": None, "std": None}
    document["predictor"]["members"][0][0]["model"] = code
    manifest.write_text(json.dumps(document))
    results = study("task=evaluate", "run=sent", *QUIET)  # Its config.yaml names no code.
    with pytest.raises(UserError, match="trust_code=True"):
        results.bundle("sgd")
    assert not Path("built").exists()
    with pytest.raises(UserError, match=r"os\.mkdir"):
        results.bundle("sgd", trust_code=True)
    assert Path("built").exists()


def test_label_is_task_predict_for_every_form_of_images(calib, home, bundle):
    folder = home / "site/images"
    calib("task=predict", f"bundle={home / 'run/bundles/sgd+temperature'}", f"input={folder}", "out=.")
    expected, paths = pd.read_csv("predictions.csv"), sorted(folder.iterdir())
    pd.testing.assert_frame_equal(bundle.label(folder), expected, check_dtype=False, rtol=1e-6)
    pixels = bundle.read(*paths)
    forms = [paths, [Image.open(path) for path in paths], pixels, (255 * pixels).round().byte().numpy()]
    forms += [str(home / "site/labels.csv"), torch.utils.data.TensorDataset(pixels, torch.full([len(pixels)], 7))]
    for images in forms:
        table = bundle.label(images).drop(columns="path")
        pd.testing.assert_frame_equal(table, expected.drop(columns="path"), check_dtype=False, atol=1e-5)
    assert bundle.label(torch.rand(2, 1, 40, 20), threshold=0).abstain.all()


def test_a_bundles_own_answers_are_not_taken_for_the_truth(calib, refusal, home, bundle):
    bundle.label(home / "site/images").to_csv("predictions.csv", index=False)
    assert "the model's own answers" in refusal("task=score", "file=predictions.csv")
    calib("task=score", "file=predictions.csv", "score.label=label", "out=reviewed", *QUIET)
    assert Results("reviewed").table.accuracy[0] == 1


def test_monitor_is_task_monitor(calib, home, bundle):
    folder = home / "site/images"
    calib("task=monitor", f"bundle={home / 'run/bundles/sgd+temperature'}", f"input={folder}", "out=watch")
    written = json.loads(Path("watch/monitor.json").read_text())
    assert json.loads(bundle.monitor(folder).as_json()) == written | {"stream": None}
    black = bundle.monitor(0.1 * torch.rand(60, 3, 16, 16, generator=torch.Generator().manual_seed(0)))
    assert black.drift and black.estimated_accuracy is None


def test_recalibrate_is_task_calibrate_and_leaves_the_bundle_as_it_is(calib, home, bundle):
    table, pixels = home / "site/labels.csv", torch.rand(4, 3, 16, 16)
    source = f"bundle={home / 'run/bundles/sgd+temperature'}"
    calib("task=calibrate", source, f"input={table}", "abstention.risk=0.3", "out=typed")
    before, new = bundle(pixels), bundle.recalibrate(table, risk=0.3)
    assert isinstance(new, Bundle) and new.abstention.risk == 0.3 and new.abstention.threshold is not None
    assert torch.equal(bundle(pixels), before) and bundle.abstention.risk == 0.2
    assert load(save(new, "saved")).manifest == load("typed").manifest
    assert torch.equal(load(new.export("exported"))(pixels), new(pixels))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda bundle: bundle.label([]), "there are no images"),
        (lambda bundle: bundle.label("absent"), "does not exist"),
        (lambda bundle: bundle.label(["absent.png"]), "cannot read the image absent.png"),
        (lambda bundle: bundle.label(np.zeros((2, 16, 16, 3), np.uint8)), r"not \[1 or 3, H, W\]"),
        (lambda bundle: bundle.label(torch.randn(2, 3, 16, 16)), r"not in \[0, 1\]"),
        (lambda bundle: bundle.label(torch.rand(2, 3, 16, 16), skip=True), "there is no setting skip"),
        (lambda bundle: bundle.monitor(torch.rand(5, 3, 16, 16)), "30"),
        (lambda bundle: bundle.recalibrate([(torch.rand(3, 16, 16), 3)]), "the label 3, and there are 3 classes"),
        (lambda bundle: bundle.recalibrate("any", calibrator="platt"), "calibrator=platt"),
        (lambda bundle: bundle.export("folder", threshold=0.1), "a bundle keeps its own"),
        (lambda bundle: save(bundle, "folder", classes=CLASSES[::-1]), "keeps its own classes"),
        (lambda bundle: study("method=swagg"), "method=swagg is not one of"),
        (lambda bundle: study("trainer.max_epoch=1"), "did you mean trainer.max_epochs"),
        (lambda bundle: study("-m", "seed=0,1"), "is no setting"),
        (lambda bundle: study("task=predict"), r"load\(\) a bundle"),
        (lambda bundle: study("model=cnn", model=torch.nn.Flatten()), "not both"),
        (lambda bundle: study(data={"training": []}), "can be train, validation"),
        (lambda bundle: Results("absent"), "is not a run folder"),
    ],
)
def test_a_mistake_gets_a_clear_error_and_writes_nothing(bundle, call, message):
    with pytest.raises(UserError, match=message):
        call(bundle)
    assert [path.name for path in Path().iterdir() if path.name != "cache"] == []
