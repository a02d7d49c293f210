"""Ensembles: of one recipe's seeds (Lakshminarayanan et al. 2017), or of a search's best runs (Pautsch et al. 2023)."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor

from calib_lightning.base import MissingTraining, Settings, UserError, UserPath, derive_seed, digest
from calib_lightning.bundles import load
from calib_lightning.evaluation import NamedPredictor
from calib_lightning.methods.baseline import baseline_stage, fit_baseline
from calib_lightning.methods.fitted import FittedPredictor, attach_validation_outputs
from calib_lightning.methods.footprint import MemoryFootprint, weight_bytes
from calib_lightning.methods.method import CustomisableMethod, Method
from calib_lightning.predictors import Members, Offloader, Predictor
from calib_lightning.runs import PredictorInfo, current_manifest
from calib_lightning.training import Job, Learner, Stage

MemberSelection = Literal["best", "greedy"]


class DeepEnsemble(CustomisableMethod):
    """`method=ensemble`: networks that are trained alike, from different seeds.

    Its first member is the baseline. No member depends on how many there are, so an ensemble can grow.
    """

    name: Literal["ensemble"]
    members: Annotated[int, Field(ge=2)]

    evaluation_settings: ClassVar[set[str]] = {*Method.evaluation_settings, "members"}

    def predictor_names(self, baseline: str) -> list[str]:
        return [baseline, self.name]

    def passes_of(self, job: Job, name: str) -> int:
        return self.members if name == self.name else 1

    def footprint(self, job: Job) -> MemoryFootprint:
        return MemoryFootprint(posterior=0, members=self.members * weight_bytes(job.network), offloaded=0)

    def fit(self, job: Job) -> Iterator[FittedPredictor]:
        wanted = self.wanted(job)
        first_stage, *other_stages = self.stages(job)
        first = job.trained(first_stage)
        if job.baseline in wanted:
            yield fit_baseline(job, first)
        if self.name not in wanted:
            return
        offloader = Offloader(job.trainers.device, job.run.checkpoints)
        members = [first.network]
        digests = [first.digest]
        seconds = first.seconds
        for trained in map(job.trained, other_stages):
            members.append(offloader.place(trained.network, first.network))
            digests.append(trained.digest)
            seconds += trained.seconds
        info = PredictorInfo(self.name, digest(digests), {"members": self.members}, training_seconds=seconds)
        yield attach_validation_outputs(job, info, Predictor(Members(members)))

    def stages(self, job: Job) -> list[Stage]:
        stages = [baseline_stage(job)]
        if self.name not in self.wanted(job):
            return stages
        for number in range(2, self.members + 1):
            seed = derive_seed(job.seed, "ensemble", number)
            learner = Learner(partial(job.new_network, len(job.splits.classes), seed), seed)
            stages.append(baseline_stage(job, name=f"member_{number}", learner=learner))
        return stages


def select_members(likelihoods: Sequence[Tensor], members: int, selection: MemberSelection) -> list[int]:
    """Return the indices of the chosen candidates, from each one's log-probabilities [N] of the validation labels.

    `best` ranks them by their own NLL. `greedy` adds, each time, the one that gives the ensemble the lowest NLL.
    """
    candidates = torch.stack(list(likelihoods)).double()  # [candidates, N]
    chosen: list[int] = []
    pooled = torch.full_like(candidates[0], -math.inf)  # The log of the chosen members' summed probabilities.
    for _ in range(members):
        scores = (candidates if selection == "best" else candidates.logaddexp(pooled)).mean(1)
        remaining = [index for index in range(len(scores)) if index not in chosen]
        best = max(remaining, key=scores.__getitem__)
        chosen.append(best)
        pooled = pooled.logaddexp(candidates[best])
    return chosen


class ChosenMember(Settings):
    """One predictor of another run, as it was when it was chosen."""

    run: UserPath
    predictor: str
    method: dict[str, Any]  # Its settings that can change without training, such as the number of draws.
    digest: str
    validation_nll: float


class SelectedEnsemble(Method):
    """An ensemble of predictors from finished runs. Each run has one vote, however many draws it averages."""

    name: Literal["selected_ensemble"]
    runs: Annotated[list[ChosenMember], Field(min_length=1)]  # The best comes first.
    selection: MemberSelection = "best"

    def predictor_names(self, baseline: str) -> list[str]:
        return ["best_member", "ensemble"]

    def label(self, baseline: str) -> str:
        return f"ensemble_of_{len(self.runs)}"

    def training_settings(self) -> dict[str, Any]:
        return {"name": self.name, "runs": [chosen.digest for chosen in self.runs]}

    def settings_of(self, job: Job, name: str) -> dict[str, Any]:
        return {"members": len(self.runs), "selection": self.selection} if name == "ensemble" else {}

    def is_baseline(self, job: Job, name: str) -> bool:
        return name == "best_member"

    def stages(self, job: Job) -> list[Stage]:
        """Return no stage, since the members are finished runs."""
        return []

    def fit(self, job: Job) -> Iterator[FittedPredictor]:
        entries = [self._borrow(job, chosen) for chosen in self.runs]
        wanted = self.wanted(job)
        if "best_member" in wanted:
            best = entries[0]
            identity = job.inference.identity(best.info.digest)
            info = PredictorInfo("best_member", identity, {"members": len(best.predictor.members)})
            info = replace(info, training_seconds=best.info.training_seconds)
            yield attach_validation_outputs(job, info, best.predictor, best.redraw)
        if "ensemble" in wanted:
            warnings = list(dict.fromkeys(warning for entry in entries for warning in entry.info.warnings))
            identity = job.inference.identity(digest(self.training_settings()))
            info = PredictorInfo("ensemble", identity, {"members": len(entries)}, warnings)
            info = replace(info, training_seconds=sum(entry.info.training_seconds or 0 for entry in entries))
            yield attach_validation_outputs(job, info, Predictor(Members(entry.predictor for entry in entries)))

    def _borrow(self, job: Job, chosen: ChosenMember) -> NamedPredictor:
        """Load a member from its own run or, if that run's checkpoints are gone, from this run's bundle."""
        try:
            if not chosen.run.is_dir():
                remedy = f"task=ensemble runs=… out={job.run.path} finds the members again"
                raise MissingTraining(f"the member {chosen.run} is gone; if it was moved, {remedy}")
            entry = job.borrow(chosen.run, chosen.predictor, chosen.method)
        except MissingTraining:
            member = self._bundled_member(job, chosen)
            if member is None:
                raise
            return NamedPredictor(PredictorInfo(chosen.predictor, chosen.digest), member)
        if entry.info.digest != chosen.digest:
            raise UserError(f"the weights in {chosen.run} are not those that were chosen for this ensemble")
        return entry

    def _bundled_member(self, job: Job, chosen: ChosenMember) -> Predictor | None:
        """Return the member's copy in this run's own bundle, if any, which outlives the member's checkpoints."""
        for info in job.run.records.predictors():
            bundle_path = job.run.bundles / info.name
            if info.file_name == "ensemble" and current_manifest(bundle_path, info.digest):
                ensemble = load(bundle_path, device=job.trainers.device, trust_code=job.has_foreign_code)
                member = ensemble.members[self.runs.index(chosen)]
                return member if isinstance(member, Predictor) else None
        return None
