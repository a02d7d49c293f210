"""From a bundle back to its predictor."""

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

from calib_lightning.base import TARGET, UserError, load_tensors, one_line, progress
from calib_lightning.bundles.bundle import Bundle
from calib_lightning.bundles.served import READOUTS, answer_to_pattern, pattern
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
    in_network,
    stored_tensors,
)
from calib_lightning.posteriors import LowRankGaussian
from calib_lightning.predictors import (
    Draws,
    Members,
    Offloader,
    Predictor,
    calibrator_from,
    sharing_features,
    with_masks,
    with_weights,
)
from calib_lightning.runs import DrawsSpec, FrozenSpec, NetworkSpec, PredictorSpec, State, read_manifest

_TOLERANCE = 0.02  # Of a probability. Devices differ by far less, and other weights or layers by far more.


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
    folder, device = Path(bundle).expanduser(), torch.device(device)
    manifest = read_manifest(folder)
    tensors, offloader = TensorReader(folder, manifest.files), Offloader(device, Path(tempfile.gettempdir()))
    reference = read_reference(folder, manifest)
    instances = [model] if isinstance(model, nn.Module) else list(model or ())
    try:
        with torch.random.fork_rng(devices=[]):  # Blank networks draw initial weights.
            builder = _Builder(
                tensors, offloader, pattern(Preprocessing(**manifest.frame), device), trust_code, instances
            )
            predictor = Bundle(builder.predictor(manifest.predictor), manifest, reference, read_trained_on(folder))
        gap = (answer_to_pattern(predictor, predictor.preprocessing) - torch.tensor(manifest.check)).abs().max()
    except (ValidationError, LookupError, TypeError, RuntimeError) as error:
        raise UserError(f"the parts of {folder} do not fit together: {one_line(error):.300}") from error
    if not gap <= _TOLERANCE:
        warnings.warn(
            f"{folder} does not answer a test image as it did when it was saved (a probability is off by {gap:.2f}): "
            "the model's code or its library has changed",
            stacklevel=2,
        )
    return predictor


@dataclass
class _Builder:
    tensors: TensorReader
    offloader: Offloader
    example: Tensor
    trust_code: bool
    instances: list[nn.Module]  # Of the models that came as objects.
    # The first network of each architecture. Later ones share the tensors that they have in common with it.
    _first: dict[str, tuple[nn.Module, State]] = field(default_factory=dict)
    _frozen: dict[str, FrozenBackbone] = field(default_factory=dict)

    def predictor(self, spec: PredictorSpec) -> Predictor:
        if isinstance(spec.members, DrawsSpec):
            members = self._draws(spec.members)
        else:
            members = Members(self._member(each) for each in progress(spec.members, "Loading", unit="member"))
        if spec.differ_only_in:
            members = sharing_features(list(members), spec.differ_only_in, self.example)
        readout = READOUTS[spec.readout](*filter(None, [spec.evidence]))
        readout.calibrator = calibrator_from(self.tensors.get(spec.calibrator)).to(self.example.device)
        return Predictor(members.mirroring() if spec.mirrors else members, readout)

    def _draws(self, spec: DrawsSpec) -> Members:
        posterior = LowRankGaussian(spec.layout, spec.observations, **self.tensors.get(spec.posterior))
        network = self._network(spec.network, {in_network(name) for name in spec.layout})[0]
        draws = Draws(network, posterior, spec.scale, spec.diagonal_scale, spec.seeds)
        return draws.members(self.offloader, "Drawing members", [self.tensors.get(each) for each in spec.batchnorm])

    def _member(self, spec: list[NetworkSpec] | PredictorSpec) -> nn.Module:
        if isinstance(spec, PredictorSpec):
            return self.predictor(spec)
        if len(spec) > 1:
            return SideBySide(self._network(each)[0] for each in spec)
        network, first = self._network(spec[0])
        if spec[0].masks:
            return with_masks(network, spec[0].masks)
        return self.offloader.place(network, first)

    def _network(self, spec: NetworkSpec, drawn: Set[str] = frozenset()) -> tuple[nn.Module, nn.Module]:
        """The network, and the one that it shares unchanged tensors with. The parameters `drawn` are set later."""
        architecture = spec.model_dump_json(exclude={"state", "masks"})
        first, known = self._first.get(architecture) or (self._blank(spec), {})
        _require_same(stored_tensors(first).keys(), spec.state.keys() | drawn)
        new = self.tensors.get({name: tensor for name, tensor in spec.state.items() if known.get(name) != tensor})
        network = with_weights(first, {name: new.pop(name) for name, _ in first.named_parameters() if name in new})
        load_tensors(network, new, strict=False)
        return network, self._first.setdefault(architecture, (network, spec.state))[0]

    def _blank(self, spec: NetworkSpec) -> Network:
        model: ModelSettings = TypeAdapter(ModelSettings).validate_python(spec.model)
        if isinstance(model, GivenModule):
            model = model.with_instance(self.instances)
        if spec.names_code and not self.trust_code:
            code = " and ".join(each[TARGET] for each in (spec.model, spec.method or {}) if TARGET in each)
            raise UserError(
                f"this bundle's model is made by calling {code or 'code that its arguments name'}: "
                "if you trust it, pass trust_code=True (trust_code=true on the command line)"
            )
        make = partial(model.without_weights().network, mean=[0] * spec.channels, std=[1] * spec.channels)
        if spec.frozen:
            network: Network = LinearProbe(self._frozen_backbone(spec.frozen, make), spec.frozen.features, spec.outputs)
        else:
            network = make(spec.outputs)
        if spec.lora:
            network.heads = list(spec.lora.heads)
            add_lora(network, spec.lora.rank, self.example)
        if spec.added_dropout:
            network.heads = network.heads if spec.dropout_before is None else [spec.dropout_before]
            network.add_dropout(spec.added_dropout)
        if spec.method:
            network = MethodNetwork(spec.method, network, spec.method_seed or 0)
        network.requires_grad_(False).eval().to(self.example.device)
        if isinstance(network, MethodNetwork):
            network.measure(self.example)
        return network

    def _frozen_backbone(self, spec: FrozenSpec, make: Callable[[int], Network]) -> FrozenBackbone:
        if (key := spec.model_dump_json()) not in self._frozen:
            network = make(spec.outputs)
            network.heads = list(spec.heads)
            frozen = FrozenBackbone(network)
            _require_same(frozen.tensors().keys(), spec.state.keys())
            load_tensors(network, self.tensors.get(spec.state), strict=False)
            self._frozen[key] = frozen.to(self.example.device)
        return self._frozen[key]


def _require_same(expected: Set[str], stored: Set[str]) -> None:
    if odd := expected ^ stored:
        raise KeyError(f"the architecture and the weights disagree on {min(odd)}")
