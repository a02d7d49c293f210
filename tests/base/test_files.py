"""We replace and delete only what we wrote, inside the run's folder, and build nothing that a task does not need."""

import json
import os
import resource
import shutil
import signal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from helpers import TINY, random_images, results, write_folders

from calib_lightning import load
from calib_lightning.base import OutputFolder

SGD = [*TINY, "method=sgd", "trainer.max_epochs=1"]
PINNED = Path(__file__).parents[1] / "pinned/format1/runs"


@pytest.fixture
def run():
    return shutil.copytree(PINNED / "adam", Path("run"))


def change_config(run, **groups):
    config = yaml.safe_load((run / "config.yaml").read_text())
    (run / "config.yaml").write_text(
        yaml.safe_dump(config | {name: config[name] | new for name, new in groups.items()})
    )


def test_a_task_that_does_not_train_builds_nothing_of_the_training(calib, run, capsys):
    trap = {"_target_": "os.mkdir", "path": str(Path("built").absolute())}
    change_config(run, trainer={"callbacks": [trap], "plugins": trap}, training={"loss": trap})
    shutil.copytree(PINNED / "evidential", "other")
    calib("task=evaluate", "run=run", "report.resamples=0")
    calib(
        "task=evaluate",
        "run=other",
        "attack=fgsm",
        "attack.limit=4",
        "attack.threats=transfer",
        "attack.transfer_from=run",
    )
    calib(
        "task=ensemble",
        "runs=[run,other]",
        "members=2",
        "corruption=none",
        "attack=none",
        "data.limit_test=10",
        "out=both",
    )
    assert "Importing" not in capsys.readouterr().err
    calib("run=run", "report.resamples=0", "trust_code=true")  # It is finished.
    assert "Importing os.mkdir" in capsys.readouterr().err and not Path("built").exists()


def test_a_stored_model_is_named_before_it_is_imported(run, refusal, capsys, calib):
    config = yaml.safe_load((run / "config.yaml").read_text())
    model = {"kind": "custom", "_target_": "absent.Net", "image_size": None, "mean": None, "std": None}
    (run / "config.yaml").write_text(yaml.safe_dump(config | {"model": model}))
    with pytest.raises(SystemExit):
        calib("task=evaluate", "run=run", "trust_code=true")
    assert capsys.readouterr().err.startswith(f"Importing absent.Net, which {run} names.")


def test_nothing_is_written_through_a_link(calib, refusal, run):
    (outside := Path("outside").absolute()).mkdir()
    (outside / "thesis.txt").write_text("mine")
    for name in (".results.csv.partial", ".calib.lock", "records/.summaries.json.partial"):
        (run / name).symlink_to(outside / "thesis.txt")
    calib("task=report", "runs=run", "report.resamples=5")
    for name in ("figures", "records/examples"):
        shutil.rmtree(run / name, ignore_errors=True)
        (run / name).symlink_to(outside)
        assert "nothing is written outside" in refusal("task=report", "runs=run")
        (run / name).unlink()
    assert {path.name: path.read_text() for path in outside.iterdir()} == {"thesis.txt": "mine"}

    index = run / "records/predictors.json"
    index.write_text(index.read_text().replace('"name": "adam"', '"name": "../../outside/adam"'))
    assert "is damaged" in refusal("task=report", "runs=run")


def test_a_users_own_files_stay(calib, refusal):
    content = pd.DataFrame({"label": [0, 1, 1], "prob": [0.2, 0.7, 0.4]}).to_csv(index=False)
    Path("a.csv").write_text(content)
    calib("task=score", "file=a.csv", "out=s")
    for name in ("ood.csv", "selective.csv"):
        Path("s", name).write_text(content)
    calib("task=score", "file=s/ood.csv", "out=s")
    assert Path("s/ood.csv").read_text() == Path("s/selective.csv").read_text() == content

    for name in ("results.csv", "report.html"):
        Path("s", name).write_text(content)
        assert "not overwriting" in refusal("task=score", "file=a.csv", "out=s")
        assert "not overwriting" in refusal("task=report", "runs=s") and Path("s", name).read_text() == content
        Path("s", name).unlink()

    Path("mine").mkdir()
    Path("mine/config.yaml").write_text("format: 1\nseed: 3\n")
    for command in (["task=score", "file=a.csv"], SGD):
        assert "was not written by" in refusal(*command, "out=mine")
    assert Path("mine/config.yaml").read_text() == "format: 1\nseed: 3\n"


def test_a_users_own_figures_stay(tmp_path):
    (figures := tmp_path / "figures").mkdir()
    (figures / "mine.png").write_bytes(b"mine")
    files = OutputFolder(tmp_path)
    assert [files.offer(f"figures/{name}.png", b"ours") for name in ("mine", "old", "edited")] == [False, True, True]
    (figures / "edited.png").write_bytes(b"mine too")
    assert files.offer("figures/new.png", b"ours") and not files.offer("figures/edited.png", b"ours")
    files.remove_stale("figures", ["figures/new.png"])
    assert {path.stem: path.read_bytes() for path in figures.iterdir()} == {
        "mine": b"mine",
        "edited": b"mine too",
        "new": b"ours",
    }


def test_a_full_disk_gets_one_line_and_the_same_command_goes_on(calib, refusal, monkeypatch):
    """A limit on the size of files stands in for it, and stops the run at another kind of file each time."""
    calib(*SGD, "data.limit_test=359", "out=whole")
    before, handler, lines = (
        resource.getrlimit(resource.RLIMIT_FSIZE),
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN),
        [],
    )
    try:
        for size in (100, 10_000, 35_000):
            resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
            lines.append(refusal(*SGD, "data.limit_test=359", "out=run"))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        signal.signal(signal.SIGXFSZ, handler)
    assert len(set(lines)) == 3 and all(line.endswith("the same command goes on") for line in lines)
    calib(*SGD, "data.limit_test=359", "out=run")
    assert results(Path("run")).equals(results(Path("whole")))


def test_a_folder_that_cannot_be_written_gets_one_line(refusal, run, monkeypatch):
    def read_only(path, *_, **__):
        raise PermissionError(13, os.strerror(13), str(path))

    Path("file").touch()
    assert "cannot write" in refusal("task=export", "bundle=run/bundles/adam", "out=file/below")
    monkeypatch.setattr(Path, "touch", read_only)
    assert "Permission denied" in refusal("task=report", "runs=run")


def test_a_bundle_with_too_few_classes_gets_one_line(run):
    manifest = json.loads((path := run / "bundles/adam/bundle.json").read_text())
    path.write_text(json.dumps(manifest | {"classes": manifest["classes"][:3]}))
    with pytest.raises(ValueError, match="names 3 classes, and its model has 10"):
        load(path.parent)


def test_a_path_with_braces_is_opened_and_an_interpolation_still_works(calib):
    write_folders(Path("${a}b/set"), *random_images(20, 2, (1, 8, 8)))
    command = [*SGD, "data=folder", "data.root=${a}b/set"]
    calib(*command, "seed=3", "out=run_${seed}")
    calib("-m", *command, "task=train", "out=${a}b/sweep")
    (run,) = Path("${a}b/sweep").glob("folder-*")
    calib("task=evaluate", f"run={run}", "method.calibrators=[]")
    assert np.isfinite([*results(Path("run_3")).nll, *results(run).nll]).all()
