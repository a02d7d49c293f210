"""Whether a folder holds the run that a command asks for: the same settings, images, initial weights and code."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch

from calib_lightning.base import UserError, check_settings, digest, source_digest, targets_in
from calib_lightning.data import Splits
from calib_lightning.models import fingerprint_tensors, fingerprints_agree
from calib_lightning.runs import IMAGES_KEY, RunFolder
from calib_lightning.studies.settings import Request, RunSettings
from calib_lightning.training import Job

_OTHER_IMAGES = "the training images differ"
_OTHER_WEIGHTS = "the weights that the model starts from differ"


def default_run_name(request: Request, splits: Splits) -> str:
    """Return the default name of a run's folder. Under `data.holdout=auto`, another risk gives the same name."""
    is_sized = request.data.holdout == "auto" and not request.data.is_audit
    images = splits.undivided_fingerprint if is_sized else splits.training_fingerprint
    model = re.sub(r"[^\w.]+", "_", request.model.label)
    settings_digest = digest(request.training_settings(), images)[:8]
    return f"{request.data.name}-{model}-{request.method.label(request.baseline)}-{settings_digest}"


@dataclass(frozen=True)
class RunIdentity:
    """What makes a requested run the same as a stored one: its settings, images, initial weights and code."""

    request: Request
    job: Job

    def default_names(self) -> Iterator[str]:
        """Yield the usual name of the run's folder, then one for when its files have changed under the same names."""
        splits = self.job.splits
        name = default_run_name(self.request, splits)
        yield name
        weights = [round(value, 3) for value in self._initial_weights or ()]
        yield f"{name}-{digest(splits.training_content, weights)[:4]}"

    def differences(self, run: RunFolder) -> list[str]:
        """Return, in words, how this run differs from the one that the folder holds, if it holds one."""
        if not run.has_something_to_lose():
            return []
        stored = run.read_study()
        recorded = run.records.identity()
        splits = self.job.splits
        images = stored.pop(IMAGES_KEY, None)
        before = check_settings(RunSettings, stored).training_settings()
        now = self.request.training_settings()
        if changed := [key for key in before | now if before.get(key) != now.get(key)]:
            return [f"{key} was {before.get(key)} and is now {now.get(key)}" for key in changed]
        if images != splits.training_fingerprint or recorded.training_content not in (None, splits.training_content):
            return [_OTHER_IMAGES]
        weights = self._initial_weights
        if recorded.initial_weights and weights and not fingerprints_agree(weights, recorded.initial_weights):
            return [_OTHER_WEIGHTS]
        return []

    def require(self, run: RunFolder) -> None:
        """Refuse a folder that holds a different run."""
        if not (differences := self.differences(run)):
            return
        remedy = "choose another out=" if self.request.run is None else "to train anew, give out= in place of run="
        if differences == [_OTHER_IMAGES] and self.request.run is not None:
            remedy = (
                "to test it on other images, give a data.root that holds its training images as before, and choose "
                "the others with data.test_folder=PATH"
            )
        if differences == [_OTHER_IMAGES] and "pixel_range" in self.job.splits.test.preprocessing.stored():
            remedy += ". If it read them with 16 bits, set data.pixel_range=[0,65535]"
        raise UserError(f"{run.path} holds a run with other training settings ({'; '.join(differences)}): {remedy}")

    def note(self, run: RunFolder) -> list[str]:
        """Store what the folder lacks of the run's identity, and return warnings of code that has been edited since."""
        if not run.has_something_to_lose():
            run.records.write("identity", {})
        with run.records.updating_identity() as recorded:
            recorded.training_content = self.job.splits.training_content
            recorded.heads = self.job.network.heads
            if duplicates := self.job.splits.duplicates:
                recorded.twins |= duplicates.decisions
            recorded.initial_weights = recorded.initial_weights or self._initial_weights
            changed = []
            for name, code in self._code_digests().items():
                if recorded.code.setdefault(name, code) != code:
                    changed.append(name)
        edited = "has been edited since this run began to train: for results of the new code, choose another out="
        return [f"{name} {edited}" for name in changed]

    @cached_property
    def _initial_weights(self) -> list[float] | None:
        """A summary of the loaded weights, which another seed leaves as they are. None if nothing is trained."""
        job = self.job
        if not self.request.trains or job.network.kind not in ("vit", "timm", "transformers", "custom"):
            return None
        if frozen := job.network.frozen_backbone:
            return fingerprint_tensors(
                tensor for name, tensor in frozen.tensors().items() if name not in ("mean", "std")
            )
        state = job.network.state_dict()
        reseeded = job.new_network(len(job.splits.classes), job.seed + 1).state_dict()
        names = (
            name for name, tensor in state.items() if isinstance(tensor, torch.Tensor) and name not in ("mean", "std")
        )
        return fingerprint_tensors(state[name] for name in names if torch.equal(state[name], reseeded[name]))

    def _code_digests(self) -> dict[str, str]:
        """Return a digest of each of the user's own classes and functions that training calls, by its `_target_`."""
        if not self.request.trains:
            return {}
        stored = self.request.stored()
        stored["method"].pop("calibrators")  # An edited calibrator is simply fitted again.
        groups = ("model", "method", "optimizer", "scheduler", "training")
        digests = {target: source_digest(target) for target in targets_in([stored[group] for group in groups])}
        return {target: code for target, code in digests.items() if code}
