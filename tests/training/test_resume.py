"""A run that is killed again and again ends exactly like one that never was."""

import sys

import pytest
import torch
from helpers import TINY, TRAINING, checkpoint, in_a_new_process

from calib_lightning.runs import load_checkpoint, save_checkpoint
from calib_lightning.training import checkpointing

pytestmark = pytest.mark.slow

# Nine steps an epoch: 1 epoch of trunk, 5 of baseline, 5 of collection with snapshots in the last 3.
STUDY = [
    *TRAINING,
    *("trainer.max_epochs=6", "model=custom", "model._target_=interruptible.Model", "report.resamples=20"),
    *("method.batch_size=4", "method.rank=3", "method.members=3", "method.batchnorm_images=48", "method.scale=auto"),
]


@pytest.fixture(scope="module")
def unbroken(calib, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    calib(*STUDY, f"out={folder}")
    return folder


def assert_same(folder, unbroken):
    assert (folder / "results.csv").read_bytes() == (unbroken / "results.csv").read_bytes()
    for stage in ("baseline", "collection"):
        ours, theirs = checkpoint(folder, stage), checkpoint(unbroken, stage)
        torch.testing.assert_close(ours["state_dict"], theirs["state_dict"], rtol=0, atol=0)
        assert (ours["global_step"], ours["history"]) == (54, theirs["history"])


def test_kill_and_sigterm_in_every_stage(calib, unbroken, tmp_path):
    def stopped(signal, at):
        return in_a_new_process(*STUDY, "out=run", STOP_WITH=signal, STOP_AT=at)

    assert stopped("SIGKILL", "train:31") == -9  # In the baseline.
    left = 54 - checkpoint(tmp_path / "run", "baseline")["global_step"]
    assert stopped("SIGTERM", f"train:{left + 27}") == 143  # In the last step of the first epoch of collection.
    done = checkpoint(tmp_path / "run", "collection")["global_step"]
    assert stopped("SIGKILL", f"train:{45 - done + 5}") == -9  # With a batch mean unfinished.
    assert stopped("SIGKILL", "eval:60") == -9  # In the search for a scale.
    assert list(tmp_path.glob("run/checkpoints/fitted/swag_diag*")) and not (tmp_path / "run/results.csv").exists()
    calib(*STUDY, "out=run")
    assert_same(tmp_path / "run", unbroken)


def test_every_epoch_is_an_exact_place_to_resume(calib, unbroken, tmp_path, monkeypatch):
    """Each attempt dies in its second save, when it has written half the file."""
    saves, real_save = [], torch.save

    def dying_save(content, file):
        saves.append(file)
        if len(saves) % 2 == 0:
            file.write(b"half")
            raise SystemExit(137)
        real_save(content, file)

    with monkeypatch.context() as patch:
        patch.setattr(checkpointing, "WORK_PER_SAVE", 0)
        patch.setattr(torch, "save", dying_save)
        for _ in range(10):
            with pytest.raises(SystemExit, match="137"):
                calib(*STUDY, "task=train", "out=run")
    calib(*STUDY, "out=run")
    assert_same(tmp_path / "run", unbroken)


def test_augmentations_and_the_annealed_kl_term_resume_exactly(calib, tmp_path):
    study = [*TINY, "task=train", "trainer.max_epochs=3", "method=evidential", "method.kl_weight=1"]
    study += ["training.mixup_alpha=1", "training.augmix=true", "training.prime=0.5"]
    calib(*study, "out=unbroken")
    real_save = torch.save
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(checkpointing, "WORK_PER_SAVE", 0)
        patch.setattr(torch, "save", lambda state, file: sys.exit() if state["epoch"] else real_save(state, file))
        calib(*study, "out=run")
    assert checkpoint(tmp_path / "run", "evidential")["global_step"] == 9
    calib(*study, "out=run")
    ours, theirs = (checkpoint(tmp_path / name, "evidential")["state_dict"] for name in ("run", "unbroken"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_a_time_limit_loses_nothing(calib, refusal, unbroken, tmp_path):
    assert "the same command goes on" in refusal(*STUDY, "+trainer.max_time={milliseconds:1}", "out=run")
    calib(*STUDY, "+trainer.max_time={hours:1}", "out=run")
    assert_same(tmp_path / "run", unbroken)


def test_a_failed_save_keeps_the_old_file(tmp_path):
    save_checkpoint({"weights": torch.ones(2)}, tmp_path / "a.ckpt")
    with pytest.raises(Exception, match="lambda"):
        save_checkpoint({"weights": lambda: 0}, tmp_path / "a.ckpt")
    assert load_checkpoint(tmp_path / "a.ckpt")["weights"].tolist() == [1, 1]
    assert [path.name for path in tmp_path.iterdir()] == ["a.ckpt"]
