"""bundle.json: what a predictor is made of. A tensor is named by the digest of its content."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, model_validator

from calib_lightning.base import Settings, UserError, check_format, format_of, names_code, write_text
from calib_lightning.runs.upgrade import SEPARATE_REFERENCE, separate_reference

MANIFEST = "bundle.json"
State = dict[str, str]  # Each tensor's digest, by its name in a module.
TensorFile = Annotated[str, Field(pattern=r"^[0-9a-f]{16}\.safetensors$")]


class LoraSpec(Settings):
    rank: int
    heads: list[str]  # They are trained whole.


class FrozenSpec(Settings):
    """The backbone under a linear head."""

    outputs: int  # Of its own heads, whose inputs are the features.
    heads: list[str]
    features: int
    state: State


class NetworkSpec(Settings):
    model: dict[str, Any]  # The group of settings, without its weights.
    outputs: int
    channels: int
    added_dropout: float | None = None
    dropout_before: str | None = None  # The layer, if it is not the last linear one.
    masks: dict[str, int] = Field(default_factory=dict)  # The seed of each dropout layer whose mask is fixed.
    state: State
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
    posterior: State
    scale: float
    diagonal_scale: float | None
    seeds: list[int]
    batchnorm: list[State]


class PredictorSpec(Settings):
    # A list of networks is one member, whose outputs are theirs end to end.
    members: "DrawsSpec | list[list[NetworkSpec] | PredictorSpec]"
    differ_only_in: str | None  # A layer, up to which the members share one pass.
    readout: Literal["softmax_mean", "dirichlet", "one_vs_rest"]
    evidence: Literal["exp", "softplus"] | None
    calibrator: State
    mirrors: bool = False  # Whether it averages each image with its mirror image.

    def networks(self) -> Iterator[NetworkSpec]:
        for member in [[self.members.network]] if isinstance(self.members, DrawsSpec) else self.members:
            yield from member.networks() if isinstance(member, PredictorSpec) else member

    def states(self) -> Iterator[State]:
        """Every tensor that it names, beginning with its own calibrator's."""
        yield self.calibrator
        yield from {
            tuple(each.frozen.state.values()): each.frozen.state for each in self.networks() if each.frozen
        }.values()
        if isinstance(self.members, DrawsSpec):
            yield from (self.members.network.state, self.members.posterior, *self.members.batchnorm)
            return
        for member in self.members:
            yield from member.states() if isinstance(member, PredictorSpec) else (each.state for each in member)


class Abstention(Settings):
    """A threshold is None if the holdout split could not guarantee one."""

    score: str
    threshold: float | None
    risk: float
    confidence: float
    set_threshold: float | list[float] | None  # A log-probability, or one for each class.
    set_coverage: float
    set_confidence: float | None
    per_class: bool = False


class ReferenceSpec(Settings):
    """Where the statistics for monitoring are."""

    files: list[TensorFile]
    state: State


class Manifest(Settings):
    release: str | None = None  # That saved it. Release 0.1 did not say.
    name: str
    digest: str
    facts: dict[str, float]
    abstention: Abstention | None = None
    frame: dict[str, Any]  # The preprocessing.
    classes: list[str]
    files: list[TensorFile]
    check: list[float]  # Its probabilities for a test pattern.
    predictor: PredictorSpec
    reference: ReferenceSpec | None = None

    @model_validator(mode="after")
    def _a_name_for_each_class(self) -> Self:
        if len(self.classes) != len(self.check):
            raise ValueError(f"it names {len(self.classes)} classes, and its model has {len(self.check)}")
        return self


def read_manifest(bundle: Path) -> Manifest:
    path = bundle / MANIFEST
    if not path.is_file():
        inside = sorted(str(each.parent) for depth in ("*", "bundles/*") for each in bundle.glob(f"{depth}/{MANIFEST}"))
        hint = f"; choose one of {', '.join(inside)}" if inside else ""
        raise UserError(f"{bundle} is not a bundle: it has no {MANIFEST}{hint}")
    try:
        document = json.loads(path.read_bytes())
        check_format(version := document.pop("format", None) if isinstance(document, dict) else None, path, "bundle")
        if version in (1, 2):
            document["reference"] = separate_reference(bundle, document.get("digest"))
        return Manifest.model_validate(document)
    except (json.JSONDecodeError, UnicodeError, ValidationError) as error:
        causes = (
            [each["msg"] for each in error.errors() if each["type"] == "value_error"]
            if isinstance(error, ValidationError)
            else []
        )
        why = "".join(f" ({cause.removeprefix('Value error, ')})" for cause in causes[:1])
        raise UserError(f"{path} is cut short or damaged{why}: copy the bundle again") from error


def write_manifest(bundle: Path, manifest: Manifest) -> None:
    document = {"format": format_of("bundle"), **manifest.model_dump()}
    write_text(bundle / MANIFEST, json.dumps(document, indent=1, ensure_ascii=False))
    (bundle / SEPARATE_REFERENCE).unlink(missing_ok=True)  # The manifest has taken it in.


def current_manifest(bundle: Path, digest: str) -> Manifest | None:
    """The bundle's manifest, if it is there, whole, and of the predictor with this digest."""
    try:
        manifest = read_manifest(bundle)
    except UserError:
        return None
    return manifest if manifest.digest == digest else None


def set_abstention(bundle: Path, digest: str, abstention: Abstention) -> None:
    if (manifest := current_manifest(bundle, digest)) and manifest.abstention != abstention:
        write_manifest(bundle, manifest.model_copy(update={"abstention": abstention}))
