"""`training.patience` and Lightning's `EarlyStopping`: the stage ends early, with its best epoch."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import TINY, checkpoint, metadata, stored
from pytorch_lightning.callbacks import EarlyStopping

from calib_lightning import Classifier
from calib_lightning.training import checkpointing
from calib_lightning.training.history import KeepHistory

# A constant, high rate, so that the validation NLL soon stops falling.
NOISY = [
    *TINY,
    "method=sgd",
    "method.calibrators=[]",
    "trainer.max_epochs=30",
    "scheduler=constant",
    "optimizer.lr=0.3",
]
NOISY += ["bundles=false", "report.resamples=0"]


def lightnings(arguments):
    return f"+trainer.callbacks=[{{_target_:pytorch_lightning.callbacks.EarlyStopping,{arguments}}}]"


class Impatient(Classifier):
    def configure_callbacks(self):
        return EarlyStopping("val_nll", patience=2)


IMPATIENT = ["method=custom", f"method._target_={__name__}.Impatient"]


def history(folder):
    return json.loads(Path(folder, "records/training.json").read_text())["training"]["baseline"]


@pytest.mark.parametrize("words", [["training.patience=2"], [lightnings("monitor:val_nll,patience:2")], IMPATIENT])
def test_it_stops_and_keeps_the_best_epoch(calib, words):
    calib(*NOISY, *words, "out=run")
    losses = [row["val_nll"] for row in history("run")]
    best = int(np.argmin(losses))
    assert len(losses) == best + 3 < 30 and [row.get("kept") for row in history("run")].index(1) == best
    (facts,) = metadata(Path("run")).values()
    assert facts["validation_nll"] == pytest.approx(losses[best], abs=1e-5)
    written = Path("run/checkpoints/baseline.ckpt").stat().st_mtime_ns
    calib(*NOISY, *words, "out=run")
    assert Path("run/checkpoints/baseline.ckpt").stat().st_mtime_ns == written


def test_the_best_epoch_is_kept_where_patience_never_runs_out(calib):
    calib(*NOISY, lightnings("monitor:val_nll,patience:99,mode:max"), "trainer.max_epochs=3", "out=run")
    losses = [row["val_nll"] for row in history("run")]
    assert len(losses) == 3 and metadata(Path("run"))["sgd"]["validation_nll"] == pytest.approx(max(losses), abs=1e-5)


@pytest.mark.slow
def test_a_stop_after_the_best_epoch_loses_nothing(calib, monkeypatch):
    calib(*NOISY, "training.patience=3", "out=whole")
    end_of_epoch = KeepHistory.on_train_epoch_end

    def crash(self, trainer, module):
        if trainer.current_epoch == len(history("whole")) - 2:
            raise MemoryError
        end_of_epoch(self, trainer, module)

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(checkpointing, "WORK_PER_SAVE", 0)
        patch.setattr(KeepHistory, "on_train_epoch_end", crash)
        calib(*NOISY, "training.patience=3", "out=broken")
    assert len(checkpoint(Path("broken"), "baseline")["history"]) == len(history("whole")) - 2
    calib(*NOISY, "training.patience=3", "out=broken")
    assert history("broken") == history("whole")
    assert (stored(Path("broken"), "sgd").log_probs == stored(Path("whole"), "sgd").log_probs).all()


@pytest.mark.slow
def test_validation_in_every_other_epoch_is_judged_by_its_own_value(calib):
    calib(*NOISY, "training.patience=1", "+trainer.check_val_every_n_epoch=2", "out=run")
    losses = [row["val_nll"] for row in history("run") if "val_nll" in row]
    assert metadata(Path("run"))["sgd"]["validation_nll"] == pytest.approx(min(losses), abs=1e-5)
    assert losses[-1] >= losses[-2]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["method=swag", "training.patience=2"], "cannot stop early"),
        (["method=swagbm", lightnings("monitor:val_nll")], "cannot stop early"),
        (["method=swa", f"+{IMPATIENT[1]}"], "cannot stop early"),
        ([lightnings("monitor:val_loss")], "monitors val_loss, and training logs val_nll"),
        (["training.patience=2", "+trainer.val_check_interval=0.5"], "whole epochs"),
    ],
)
def test_what_cannot_stop_early_is_refused_before_training(refusal, words, message):
    assert message in refusal(*NOISY, *words, "out=run")
    assert not Path("run").exists()
