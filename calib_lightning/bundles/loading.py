"""Loading a bundle: its predictor is rebuilt from the manifest and the tensors, and checked on a test image."""

import os
import tempfile
import warnings
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
from pydantic import TypeAdapter, ValidationError
from torch import Tensor, nn

from calib_lightning.base import TARGET, UserError, error_in_one_line, load_tensors, progress
from calib_lightning.bundles.bundle import Bundle
from calib_lightning.bundles.served import READOUTS, make_test_pattern, predict_test_pattern
from calib_lightning.bundles.statistics import read_reference, read_trained_on
from calib_lightning.bundles.tensors import TensorReader
from calib_lightning.data import Preprocessing
from calib_lightning.models import (
    FrozenBackbone,
    GivenModule,
    LinearProbe,
    MethodNetwork,
    ModelSettings,
    Network,
    SideBySide,
    add_lora,
    name_in_network,
    stored_tensors,
)
from calib_lightning.posteriors import LowRankGaussian
from calib_lightning.predictors import (
    CustomScore,
    Members,
    Offloader,
    PosteriorDraws,
    Predictor,
    calibrator_from_state,
    copy_with_weights,
    share_member_features,
    with_dropout_masks,
)
from calib_lightning.runs import (
    DrawsSpec,
    FrozenSpec,
    Manifest,
    NetworkSpec,
    PredictorSpec,
    TensorDigests,
    read_manifest,
)

# How far a probability on the test image may be from the saved one. Devices differ by far less, and other weights or
# layers by far more.
_TOLERANCE = 0.02


def load(
    bundle: str | os.PathLike[str],
    *,
    model: nn.Module | Sequence[nn.Module] | None = None,
    device: str | torch.device = "cpu",
    trust_code: bool = False,
) -> Bundle:
    """Load a predictor that a run or `save` has saved.

    Args:
        bundle: A folder under a run's `bundles/`, or an exported one.
        model: An instance of its model, or one of each kind, if that came as an object. Its weights do not matter.
        device: Where its members go.
        trust_code: Allow it to import and call the code that it names, as it does for your own model or method.

    Returns:
        A `Predictor` that also knows its classes, its preprocessing and its thresholds.

    Example:
        ```python
        bundle = load("my_run/bundles/swagbm")
        predictions = bundle.label("new_images")
        ```
    """
    folder = Path(bundle).expanduser()
    device = torch.device(device)
    manifest = read_manifest(folder)
    tensors = TensorReader(folder, manifest.files)
    offloader = Offloader(device, Path(tempfile.gettempdir()))
    reference = read_reference(folder, manifest)
    instances = [model] if isinstance(model, nn.Module) else list(model or ())
    try:
        with torch.random.fork_rng(devices=[]):  # Blank networks draw initial weights.
            example = make_test_pattern(Preprocessing(**manifest.frame), device)
            builder = _Builder(tensors, offloader, example, trust_code, instances)
            scored = builder.predictor(manifest.predictor).scored_by(builder.abstention_score(manifest))
            predictor = Bundle(scored, manifest, reference, read_trained_on(folder))
        predictor.folder = folder.absolute()
        gap = (predict_test_pattern(predictor, predictor.preprocessing) - torch.tensor(manifest.check)).abs().max()
    except (ValidationError, LookupError, TypeError, RuntimeError) as error:
        raise UserError(f"the parts of {folder} do not fit together: {error_in_one_line(error):.300}") from error
    if not gap <= _TOLERANCE:
        warnings.warn(
            f"{folder} does not answer a test image as it did when it was saved (a probability is off by {gap:.2f}): "
            "the model's code or its library has changed",
            stacklevel=2,
        )
    return predictor


@dataclass
class _Builder:
    """A builder of a predictor's parts, from their specs in the manifest and their stored tensors."""

    tensors: TensorReader
    offloader: Offloader
    example: Tensor  # One image [1, C, H, W], on the device that the parts go to.
    trust_code: bool
    instances: list[nn.Module]  # Of the models that came as objects.
    # The first network of each architecture. Later ones share the tensors that they have in common with it.
    _templates: dict[str, tuple[nn.Module, TensorDigests]] = field(default_factory=dict)
    _frozen_backbones: dict[str, FrozenBackbone] = field(default_factory=dict)  # By their spec, as JSON.

    def predictor(self, spec: PredictorSpec) -> Predictor:
        """Build a predictor: its members, its readout and its calibrator."""
        if isinstance(spec.members, DrawsSpec):
            members = self._draws(spec.members)
        else:
            members = Members(self._member(member) for member in progress(spec.members, "Loading", unit="member"))
        if spec.differ_only_in:
            members = share_member_features(list(members), spec.differ_only_in, self.example)
        readout_arguments = [spec.evidence] if spec.evidence else []
        readout = READOUTS[spec.readout](*readout_arguments)
        if spec.custom_calibrator:
            self._require_trust("calibrator", spec.custom_calibrator[TARGET])
        calibrator = calibrator_from_state(self.tensors.get(spec.calibrator), spec.custom_calibrator)
        readout.calibrator = calibrator.to(self.example.device)
        return Predictor(members.mirroring() if spec.mirrors else members, readout)

    def abstention_score(self, manifest: Manifest) -> dict[str, CustomScore]:
        """Build the score that the bundle abstains by, under its name, if that is a user's own."""
        name = manifest.abstention.score if manifest.abstention else ""
        if not (spec := manifest.predictor.scores.get(name)):
            return {}
        self._require_trust("score", spec.config[TARGET])
        score = CustomScore(name, spec.config)
        score.load_state(self.tensors.get(spec.state))
        return {name: score}

    def _require_trust(self, part: str, code: str) -> None:
        if not self.trust_code:
            raise UserError(
                f"this bundle's {part} is made by calling {code}: "
                "if you trust it, pass trust_code=True (trust_code=true on the command line)"
            )

    def _draws(self, spec: DrawsSpec) -> Members:
        """Draw the members again from their stored posterior, with their seeds and BatchNorm statistics."""
        posterior = LowRankGaussian(spec.layout, spec.observations, **self.tensors.get(spec.posterior))
        network, _ = self._network(spec.network, {name_in_network(name) for name in spec.layout})
        draws = PosteriorDraws(network, posterior, spec.scale, spec.diagonal_scale, spec.seeds)
        return draws.members(self.offloader, "Drawing members", [self.tensors.get(state) for state in spec.batchnorm])

    def _member(self, spec: list[NetworkSpec] | PredictorSpec) -> nn.Module:
        """Build one member: a predictor, several networks side by side, or one network."""
        if isinstance(spec, PredictorSpec):
            return self.predictor(spec)
        if len(spec) > 1:
            return SideBySide(self._network(network_spec)[0] for network_spec in spec)
        network, template = self._network(spec[0])
        if spec[0].masks:
            return with_dropout_masks(network, spec[0].masks)
        return self.offloader.place(network, template)

    def _network(self, spec: NetworkSpec, drawn: Set[str] = frozenset()) -> tuple[nn.Module, nn.Module]:
        """Build a network. Return it and its template, the first of its architecture, whose equal tensors it shares.

        The parameters that are named in `drawn` come from a posterior, and are set later.
        """
        architecture = spec.model_dump_json(exclude={"state", "masks"})
        template, template_state = self._templates.get(architecture) or (self._blank_network(spec), {})
        _require_same_names(stored_tensors(template).keys(), spec.state.keys() | drawn)
        differing = {name: digest for name, digest in spec.state.items() if template_state.get(name) != digest}
        tensors = self.tensors.get(differing)
        parameters = {name: tensors.pop(name) for name, _ in template.named_parameters() if name in tensors}
        network = copy_with_weights(template, parameters)
        load_tensors(network, tensors, strict=False)  # What is left are buffers.
        template, _ = self._templates.setdefault(architecture, (network, spec.state))
        return network, template

    def _blank_network(self, spec: NetworkSpec) -> Network:
        """Build a network's architecture without its weights. Refuse to call code that is not trusted."""
        model: ModelSettings = TypeAdapter(ModelSettings).validate_python(spec.model)
        if isinstance(model, GivenModule):
            model = model.with_instance(self.instances)
        if spec.names_code:
            code = " and ".join(config[TARGET] for config in (spec.model, spec.method or {}) if TARGET in config)
            self._require_trust("model", code or "code that its arguments name")
        make_network = partial(model.without_weights().network, mean=[0] * spec.channels, std=[1] * spec.channels)
        if spec.frozen:
            backbone = self._frozen_backbone(spec.frozen, make_network)
            network: Network = LinearProbe(backbone, spec.frozen.features, spec.outputs)
        else:
            network = make_network(spec.outputs)
        if spec.lora:
            network.heads = list(spec.lora.heads)
            add_lora(network, spec.lora.rank, self.example)
        if spec.added_dropout:
            if spec.dropout_before is not None:
                network.heads = [spec.dropout_before]
            network.add_dropout(spec.added_dropout)
        if spec.method:
            network = MethodNetwork(spec.method, network, spec.method_seed or 0)
        network.requires_grad_(False).eval().to(self.example.device)
        if isinstance(network, MethodNetwork):
            network.measure(self.example)
        return network

    def _frozen_backbone(self, spec: FrozenSpec, make_network: Callable[[int], Network]) -> FrozenBackbone:
        """Return a frozen backbone with its weights. It is built once, and all members then share it."""
        key = spec.model_dump_json()
        if key not in self._frozen_backbones:
            network = make_network(spec.outputs)
            network.heads = list(spec.heads)
            frozen = FrozenBackbone(network)
            _require_same_names(frozen.tensors().keys(), spec.state.keys())
            load_tensors(network, self.tensors.get(spec.state), strict=False)
            self._frozen_backbones[key] = frozen.to(self.example.device)
        return self._frozen_backbones[key]


def _require_same_names(expected: Set[str], stored: Set[str]) -> None:
    """Refuse stored tensors whose names are not exactly those that the architecture expects."""
    if mismatched := expected ^ stored:
        raise KeyError(f"the architecture and the weights disagree on {min(mismatched)}")
