"""The deep ensemble (Lakshminarayanan et al. 2017): one recipe trained from several seeds."""

from collections.abc import Iterator
from functools import partial
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from calib_lightning.base.hashing import derive_seed, digest
from calib_lightning.methods.baseline import baseline_stage, fit_baseline
from calib_lightning.methods.fitted import Fitted, validated
from calib_lightning.methods.footprint import Footprint, weight_bytes
from calib_lightning.methods.method import Method, OverAnyClassifier
from calib_lightning.predictors.members import Members, Offloader
from calib_lightning.predictors.predictor import Predictor
from calib_lightning.store.predictors import PredictorInfo
from calib_lightning.training.job import Job
from calib_lightning.training.stage import Learner, Stage


class DeepEnsemble(OverAnyClassifier):
    """Its first member is the baseline. No member depends on how many there are, so an ensemble can grow."""

    name: Literal["ensemble"]
    members: Annotated[int, Field(ge=2)]

    evaluation_settings: ClassVar[set[str]] = {*Method.evaluation_settings, "members"}

    def predictor_names(self, baseline: str) -> list[str]:
        return [baseline, self.name]

    def passes_of(self, job: Job, name: str) -> int:
        return self.members if name == self.name else 1

    def footprint(self, job: Job) -> Footprint:
        return Footprint(0, self.members * weight_bytes(job.network), 0)

    def fit(self, job: Job) -> Iterator[Fitted]:
        wanted, (baseline, *others) = self.wanted(job), self.stages(job)
        first = job.trained(baseline)
        if job.baseline in wanted:
            yield fit_baseline(job, first)
        if self.name not in wanted:
            return
        offloader, members, digests = (
            Offloader(job.trainers.device, job.run.checkpoints),
            [first.network],
            [first.digest],
        )
        seconds = first.seconds
        for trained in map(job.trained, others):
            members.append(offloader.place(trained.network, first.network))
            digests.append(trained.digest)
            seconds += trained.seconds
        info = PredictorInfo(self.name, digest(digests), {"members": self.members}, training_seconds=seconds)
        yield validated(job, info, Predictor(Members(members)))

    def stages(self, job: Job) -> list[Stage]:
        stages = [baseline_stage(job)]
        for number in range(2, self.members + 1) if self.name in self.wanted(job) else ():
            seed = derive_seed(job.seed, "ensemble", number)
            learner = Learner(partial(job.new_network, len(job.splits.classes), seed), seed)
            stages.append(baseline_stage(job, name=f"member_{number}", learner=learner))
        return stages
