"""What a bundle promises of each of its outputs. An exported file's metadata and a model card both say just this."""

from dataclasses import dataclass

from calib_lightning.runs import Manifest


@dataclass(frozen=True)
class Promise:
    """A rate that holds for images like those that its threshold was set on."""

    rate: str  # sensitivity, specificity, precision, risk, coverage or coverage_of_each_class
    level: float
    confidence: float | None  # None promises it only on average over holdouts.
    basis: str  # guaranteed or cross_validated


def promises_of(manifest: Manifest) -> dict[str, Promise]:
    """Return the bundle's promises, by the output that each is about: `answer`, `abstain` or `set`."""
    promises = {}
    decision = manifest.decision
    if decision and decision.settings.promise and decision.basis != "none":
        promises["answer"] = Promise(*decision.settings.promise, decision.confidence, decision.basis)
    if abstention := manifest.abstention:
        basis = "cross_validated" if abstention.cross_validated else "guaranteed"
        if abstention.threshold is not None:
            promises["abstain"] = Promise("risk", abstention.risk, abstention.confidence, basis)
        if abstention.set_threshold is not None:
            rate = "coverage_of_each_class" if abstention.per_class else "coverage"
            promises["set"] = Promise(rate, abstention.set_coverage, abstention.set_confidence, basis)
    return promises
