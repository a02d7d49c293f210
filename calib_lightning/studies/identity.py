"""Whether a folder holds the run that a command asks for: the same settings, images, initial weights and code."""

import ast
import inspect
import re
import sysconfig
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch

from calib_lightning.base import TARGET, UserError, bind, checked, digest, targets_in
from calib_lightning.data import Splits
from calib_lightning.models import agree, summary_of
from calib_lightning.runs import IMAGES_KEY, RunFolder
from calib_lightning.studies.settings import Request, RunSettings
from calib_lightning.training import Job

_OTHER_IMAGES, _OTHER_WEIGHTS = "the training images differ", "the weights that the model starts from differ"


def usual_name(request: Request, splits: Splits) -> str:
    """Of a run's folder. Where the holdout follows the risk, another risk leads to the same folder."""
    is_sized = request.data.holdout == "auto" and not request.data.is_audit
    images = splits.undivided_fingerprint if is_sized else splits.training_fingerprint
    model, settings = re.sub(r"[^\w.]+", "_", request.model.label), digest(request.training_settings(), images)[:8]
    return f"{request.data.name}-{model}-{request.method.label(request.baseline)}-{settings}"


@dataclass(frozen=True)
class RunIdentity:
    request: Request
    job: Job

    def default_names(self) -> Iterator[str]:
        """The second is for files that have changed under the same names."""
        splits = self.job.splits
        yield (name := usual_name(self.request, splits))
        yield f"{name}-{digest(splits.training_content, [round(each, 3) for each in self._initial_weights or ()])[:4]}"

    def differences(self, run: RunFolder) -> list[str]:
        """Between this run and any that the folder holds."""
        if not run.has_something_to_lose():
            return []
        stored, known, splits = run.read_study(), run.records.identity(), self.job.splits
        images = stored.pop(IMAGES_KEY, None)
        before, now = checked(RunSettings, stored).training_settings(), self.request.training_settings()
        if changed := [key for key in before | now if before.get(key) != now.get(key)]:
            return [f"{key} was {before.get(key)} and is now {now.get(key)}" for key in changed]
        if images != splits.training_fingerprint or known.training_content not in (None, splits.training_content):
            return [_OTHER_IMAGES]
        weights = self._initial_weights
        return (
            [_OTHER_WEIGHTS] if known.initial_weights and weights and not agree(weights, known.initial_weights) else []
        )

    def require(self, run: RunFolder) -> None:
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
        """Stores what the run does not know of itself yet. Returns warnings of code that has changed since."""
        if not run.has_something_to_lose():
            run.records.write("identity", {})
        with run.records.updating_identity() as known:
            known.training_content, known.heads = self.job.splits.training_content, self.job.network.heads
            known.twins |= duplicates.decisions if (duplicates := self.job.splits.duplicates) else {}
            known.initial_weights = known.initial_weights or self._initial_weights
            changed = [name for name, code in self._code().items() if known.code.setdefault(name, code) != code]
        edited = "has been edited since this run began to train: for results of the new code, choose another out="
        return [f"{name} {edited}" for name in changed]

    @cached_property
    def _initial_weights(self) -> list[float] | None:
        """Those that another seed leaves as they are, and so were loaded. They matter only to a task that trains."""
        job = self.job
        if not self.request.trains or job.network.kind not in ("vit", "timm", "transformers", "custom"):
            return None
        if frozen := job.network.frozen_backbone:
            return summary_of(each for name, each in frozen.tensors().items() if name not in ("mean", "std"))
        own, other = job.network.state_dict(), job.new_network(len(job.splits.classes), job.seed + 1).state_dict()
        names = (name for name, each in own.items() if isinstance(each, torch.Tensor) and name not in ("mean", "std"))
        return summary_of(own[name] for name in names if torch.equal(own[name], other[name]))

    def _code(self) -> dict[str, str]:
        """Of the user's own classes and functions, less their comments and layout. What they call is not followed."""
        found, stored, groups = {}, self.request.stored(), ("model", "method", "optimizer", "scheduler", "training")
        for target in targets_in([stored[group] for group in groups]) if self.request.trains else ():
            with suppress(UserError, OSError, TypeError, SyntaxError):  # It has no source.
                code = bind({TARGET: target}, target).func
                if not Path(inspect.getfile(code)).is_relative_to(sysconfig.get_path("purelib")):
                    found[target] = digest(ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(code)))))
        return found
