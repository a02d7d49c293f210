"""bundle.json: what a predictor is made of. A tensor is named by the digest of its content."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, ValidationError, model_validator

from calib_lightning.base import (
    Settings,
    UserError,
    check_format,
    damaged_bundle_error,
    names_code,
    newest_format_of,
    write_text,
)
from calib_lightning.runs.decision import Decision
from calib_lightning.runs.evidence import Evidence
from calib_lightning.runs.upgrade import SEPARATE_REFERENCE, read_separate_reference

MANIFEST = "bundle.json"
TensorDigests = dict[str, str]  # Each tensor's digest, by its name in a module.
TensorFile = Annotated[str, Field(pattern=r"^[0-9a-f]{16}\.safetensors$")]


class LoraSpec(Settings):
    """The low-rank adapters of a network."""

    rank: int
    heads: list[str]  # They are trained whole.


class FrozenSpec(Settings):
    """The backbone under a linear head."""

    outputs: int  # Of its own heads, whose inputs are the features.
    heads: list[str]
    features: int
    state: TensorDigests


class NetworkSpec(Settings):
    """One network: how to build it, and the tensors to load into it."""

    model: dict[str, Any]  # The group of settings, without its weights.
    outputs: int
    channels: int
    added_dropout: float | None = None
    dropout_before: str | None = None  # The layer, if it is not the last linear one.
    masks: dict[str, int] = Field(default_factory=dict)  # The seed of each dropout layer whose mask is fixed.
    state: TensorDigests
    method: dict[str, Any] | None = None  # A user's own, with its arguments, if the network predicts through it.
    method_seed: int | None = None
    lora: LoraSpec | None = None
    frozen: FrozenSpec | None = None

    @property
    def names_code(self) -> bool:
        """Whether loading it imports and calls something."""
        return bool(self.method) or names_code(self.model)


class DrawsSpec(Settings):
    """Members as a SWAG posterior and seeds."""

    network: NetworkSpec  # Without the weights that the posterior covers.
    layout: dict[str, list[int]]
    observations: int
    posterior: TensorDigests
    scale: float
    diagonal_scale: float | None
    seeds: list[int]
    batchnorm: list[TensorDigests]


class ScoreSpec(Settings):
    """An uncertainty score of the user's."""

    config: dict[str, Any]  # Its `_target_` and arguments.
    state: TensorDigests


class PredictorSpec(Settings):
    """A predictor: its members, the readout that combines them, and its calibrator."""

    # A list of networks is one member, whose outputs are theirs end to end.
    members: "DrawsSpec | list[list[NetworkSpec] | PredictorSpec]"
    differ_only_in: str | None  # A layer, up to which the members share one pass.
    readout: Literal["softmax_mean", "dirichlet", "one_vs_rest"]
    evidence: Literal["exp", "softplus"] | None
    calibrator: TensorDigests
    mirrors: bool = False  # Whether it averages each image with its mirror image.
    custom_calibrator: dict[str, Any] | None = (
        None  # A `_target_` and its arguments. `calibrator` has its fitting rows.
    )
    scores: dict[str, ScoreSpec] = Field(default_factory=dict)

    def networks(self) -> Iterator[NetworkSpec]:
        """Yield the network of each member at any depth. Draws from a posterior share one."""
        if isinstance(self.members, DrawsSpec):
            yield self.members.network
            return
        for member in self.members:
            yield from member.networks() if isinstance(member, PredictorSpec) else member

    def states(self) -> Iterator[TensorDigests]:
        """Yield every state that it names, beginning with its own calibrator's."""
        yield self.calibrator
        yield from (score.state for score in self.scores.values())
        backbones = [network.frozen.state for network in self.networks() if network.frozen]
        distinct_backbones = {tuple(state.values()): state for state in backbones}
        yield from distinct_backbones.values()
        if isinstance(self.members, DrawsSpec):
            yield from (self.members.network.state, self.members.posterior, *self.members.batchnorm)
            return
        for member in self.members:
            if isinstance(member, PredictorSpec):
                yield from member.states()
            else:
                yield from (network.state for network in member)


class Abstention(Settings):
    """The thresholds for abstaining and for prediction sets. Each is None if the holdout could not guarantee one."""

    score: str
    threshold: float | None
    risk: float
    confidence: float
    set_threshold: float | list[float] | None  # A log-probability, or one for each class.
    set_coverage: float
    set_confidence: float | None
    per_class: bool = False
    cross_validated: bool = False  # Whether they rest on out-of-fold answers, and so are no guarantee.


class Thresholds(NamedTuple):
    """All that a run's analysis gives a bundle. The fields are those of the `Manifest`."""

    abstention: Abstention | None
    decision: Decision | None
    class_shares: list[float] | None


class ReferenceSpec(Settings):
    """The files and tensors that hold the statistics for monitoring."""

    files: list[TensorFile]
    state: TensorDigests


class Manifest(Settings):
    """The content of bundle.json."""

    release: str | None = None  # The release that saved it. Release 0.1 did not say.
    name: str
    digest: str
    facts: dict[str, float]
    abstention: Abstention | None = None
    decision: Decision | None = None  # Only if one was set.
    class_shares: list[float] | None = None  # The class prior that its probabilities assume.
    frame: dict[str, Any]  # The preprocessing.
    classes: list[str]
    files: list[TensorFile]
    check: list[float]  # Its probabilities for a test pattern.
    predictor: PredictorSpec
    reference: ReferenceSpec | None = None
    evidence: Evidence | None = None  # Only once it has left its run, whose records say all that until then.

    @property
    def names_code(self) -> bool:
        """Whether loading it imports and calls something. It loads only the score that it abstains by."""
        has_custom_score = self.abstention is not None and self.abstention.score in self.predictor.scores
        has_custom_network = any(network.names_code for network in self.predictor.networks())
        return has_custom_score or has_custom_network or self.predictor.custom_calibrator is not None

    @model_validator(mode="after")
    def _a_name_for_each_class(self) -> Self:
        if len(self.classes) != len(self.check):
            raise ValueError(f"it names {len(self.classes)} classes, and its model has {len(self.check)}")
        return self


def read_manifest(bundle: Path) -> Manifest:
    """Return a bundle's manifest in the current format. Refuse a folder that has none, or a damaged one."""
    path = bundle / MANIFEST
    if not path.is_file():
        inner_manifests = [*bundle.glob(f"*/{MANIFEST}"), *bundle.glob(f"bundles/*/{MANIFEST}")]
        inner_bundles = sorted(str(manifest.parent) for manifest in inner_manifests)
        hint = f"; choose one of {', '.join(inner_bundles)}" if inner_bundles else ""
        raise UserError(f"{bundle} is not a bundle: it has no {MANIFEST}{hint}")
    try:
        document = json.loads(path.read_bytes())
        version = document.pop("format", None) if isinstance(document, dict) else None
        check_format(version, path, "bundle")
        if version in (1, 2):
            document["reference"] = read_separate_reference(bundle, document.get("digest"))
        return Manifest.model_validate(document)
    except (json.JSONDecodeError, UnicodeError, ValidationError) as error:
        problems = error.errors() if isinstance(error, ValidationError) else []
        causes = [problem["msg"] for problem in problems if problem["type"] == "value_error"]
        raise damaged_bundle_error(path, causes[0].removeprefix("Value error, ") if causes else "") from error


def write_manifest(bundle: Path, manifest: Manifest) -> None:
    document = {"format": newest_format_of("bundle"), **manifest.model_dump()}
    write_text(bundle / MANIFEST, json.dumps(document, indent=1, ensure_ascii=False))
    (bundle / SEPARATE_REFERENCE).unlink(missing_ok=True)  # The manifest has taken it in.


def current_manifest(bundle: Path, digest: str) -> Manifest | None:
    """Return the bundle's manifest if it is there, whole, and of the predictor with this digest, and else None."""
    try:
        manifest = read_manifest(bundle)
    except UserError:
        return None
    return manifest if manifest.digest == digest else None


def set_thresholds(bundle: Path, digest: str, thresholds: Thresholds) -> None:
    """Store new thresholds in the bundle's manifest, if it is of the predictor with this digest."""
    manifest = current_manifest(bundle, digest)
    if manifest and (renewed := manifest.model_copy(update=thresholds._asdict())) != manifest:
        write_manifest(bundle, renewed)
