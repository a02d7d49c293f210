"""The cache saves time, and changes no result."""

import os
import shutil
from pathlib import Path

import pandas as pd
import pytest
from helpers import TRAINING, results, write_table
from on_a_device import tiny_dinov2

from calib_lightning.base import cache_folder, read_from_cache, trim_cache, write_to_cache
from calib_lightning.evaluation import InferenceSettings


@pytest.fixture
def probe():
    write_table(Path("own"), 90)
    model = [*tiny_dinov2(Path("dinov2")), "model.finetune=head"]
    return [*TRAINING, *model, "method=sgd", "data=csv", "data.root=own/labels.csv", "report.resamples=0"]


def cached_features():
    return sorted(cache_folder().glob("features/*/*.features"))


def test_a_damaged_file_is_made_again(calib, probe):
    calib(*probe, "out=first")
    for path in cached_features():
        path.write_bytes(path.read_bytes()[:-64] + bytes(64))
    calib(*probe, "out=second")
    pd.testing.assert_frame_equal(results(Path("first")), results(Path("second")))


def test_an_image_that_changes_meanwhile_leaves_nothing_in_the_cache(calib, refusal, probe):
    shutil.copytree("own/images", "backup")

    def meddling(self, *arguments, batch_for=InferenceSettings.batch_for):
        for path in Path("own/images").iterdir():
            shutil.copy("backup/0000.png", path)
        return batch_for(self, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(InferenceSettings, "batch_for", meddling)
        assert "changed while it was being read" in refusal(*probe, "out=run")
    assert not cached_features()


def test_the_monitor_adds_no_features_and_the_command_shows_and_clears_them(calib, probe, capsys):
    calib(*probe, "out=run")
    write_table(Path("new"), 40, seed=1)
    before = cached_features()
    calib("task=monitor", "bundle=run/bundles/sgd", "input=new/images", "out=watch")
    (download := cache_folder() / "mnist/train.gz").parent.mkdir()
    download.write_bytes(b"data")
    capsys.readouterr()
    calib("task=cache")
    assert cached_features() == before != [] and "features: frozen" in capsys.readouterr().out
    calib("task=cache", "clear=true")
    assert not cached_features() and download.exists()


def test_the_files_that_were_used_longest_ago_go_first(monkeypatch):
    paths = [cache_folder() / "scans" / name for name in ("read", "oldest", "older", "old")]
    for days, path in enumerate(paths, 1):
        write_to_cache(path, bytes(1000))
        os.utime(path, (days * 86400,) * 2)
    assert read_from_cache(paths[0]) == bytes(1000)
    monkeypatch.setenv("CALIB_CACHE_GB", "2.5e-6")
    trim_cache.__wrapped__(cache_folder())
    assert [path.name for path in paths if path.exists()] == ["read", "old"]
