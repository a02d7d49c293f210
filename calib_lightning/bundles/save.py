"""From a run's predictors to their bundles."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from torch import Tensor, nn

from calib_lightning.base.errors import UserError
from calib_lightning.base.version import VERSION
from calib_lightning.bundles.bundled import READOUTS, answer_to_pattern
from calib_lightning.bundles.reference_file import REFERENCE, reference_files, write_reference
from calib_lightning.bundles.tensors import SHARED, TensorWriter
from calib_lightning.bundles.trained_on import TRAINED_ON, write_trained_on
from calib_lightning.data.preprocessing import Preprocessing
from calib_lightning.models.network import Network, in_network, networks_in, stored_tensors
from calib_lightning.monitoring.reference import Reference
from calib_lightning.predictors.drawn import Drawn
from calib_lightning.predictors.dropout import mask_seeds
from calib_lightning.predictors.members import OnDisk
from calib_lightning.predictors.predictor import Predictor
from calib_lightning.runtime.console import progress
from calib_lightning.store.bundles import (
    MANIFEST,
    Abstention,
    DrawsSpec,
    Manifest,
    NetworkSpec,
    PredictorSpec,
    current_manifest,
    read_manifest,
    write_manifest,
)
from calib_lightning.store.predictors import PredictorInfo


def save_bundles(
    folder: Path,
    predictors: Sequence[tuple[PredictorInfo, Predictor]],
    preprocessing: Preprocessing,
    classes: list[str],
    references: Mapping[str, Reference] | None = None,
    trained_on: np.ndarray | None = None,
    thresholds: Mapping[str, Abstention] | None = None,
) -> None:
    """A bundle that is already current stays as it is.

    `references` are by key and `thresholds` by name. `trained_on` has the digests of the training images' files.
    """
    writer = TensorWriter(folder / SHARED)
    for info, predictor in progress(predictors, "Saving bundles", unit="predictor"):
        if references and (reference := references.get(info.key)):
            write_reference(folder / info.name, info.digest, reference, writer)
        if trained_on is not None:
            write_trained_on(folder / info.name, trained_on)
        if (known := current_manifest(folder / info.name, info.digest)) and writer.holds(known.files):
            continue
        spec, check = _predictor(predictor, writer), answer_to_pattern(predictor, preprocessing).tolist()
        about = {
            "release": VERSION,
            "name": info.name,
            "digest": info.digest,
            "facts": info.metadata,
            "classes": classes,
        }
        made_of = {
            "frame": preprocessing.stored() | {"page": preprocessing.page},
            "files": writer.finish(),
            "check": check,
            "predictor": spec,
        }
        promise = {"abstention": (thresholds or {}).get(info.name)}
        write_manifest(folder / info.name, Manifest.model_validate(about | made_of | promise))
    _remove_renamed(folder, [info for info, _ in predictors])
    with suppress(UserError):  # A bundle that cannot be read may need any of them.
        bundles = [path.parent for path in folder.glob(f"*/{MANIFEST}")]
        needed = {file for each in bundles for file in (*read_manifest(each).files, *reference_files(each))}
        for path in (folder / SHARED).glob("[0-9a-f]" * 16 + ".safetensors"):
            if path.name not in needed:
                path.unlink()


def predates_references(folder: Path, info: PredictorInfo) -> bool:
    """Whether the predictor has a current bundle from a release that stored no statistics for monitoring."""
    return bool(current_manifest(folder / info.name, info.digest)) and not (folder / info.name / REFERENCE).exists()


def _remove_renamed(folder: Path, current: list[PredictorInfo]) -> None:
    """A bundle that is now under another name would keep old thresholds under its old one."""
    homes = {info.digest: folder / info.name for info in current}
    for bundle in [path.parent for path in folder.glob(f"*/{MANIFEST}")]:
        with suppress(UserError, OSError):  # It cannot be read, or the user has put something else beside it.
            manifest = read_manifest(bundle)
            if manifest.name == bundle.name and not bundle.samefile(homes.get(manifest.digest, bundle)):
                (bundle / MANIFEST).unlink()
                (bundle / REFERENCE).unlink(missing_ok=True)
                (bundle / TRAINED_ON).unlink(missing_ok=True)
                bundle.rmdir()


def _predictor(predictor: Predictor, writer: TensorWriter) -> PredictorSpec:
    members, readout = predictor.members, predictor.readout
    return PredictorSpec.model_validate(
        {
            "members": _draws(members, writer) if isinstance(members, Drawn) else [_member(m, writer) for m in members],
            "differ_only_in": getattr(members, "head", None),
            "readout": next(name for name, kind in READOUTS.items() if type(readout) is kind),
            "evidence": getattr(readout, "evidence", None),
            "calibrator": writer.put(readout.calibrator.state_dict()),
            "mirrors": members.mirrors,
        }
    )


def _draws(members: Drawn, writer: TensorWriter) -> DrawsSpec:
    draws, posterior = members.draws, members.draws.posterior
    covered = {in_network(name) for name in posterior.layout}
    rest = {name: tensor for name, tensor in stored_tensors(draws.network).items() if name not in covered}
    return DrawsSpec(
        network=_network(draws.network, rest, writer),
        layout=posterior.layout,
        observations=posterior.count,
        posterior=writer.put({"mean": posterior.mean, "std": posterior.std, "deviations": posterior.deviations}),
        scale=draws.scale,
        diagonal_scale=draws.diagonal_scale,
        seeds=draws.seeds,
        batchnorm=[writer.put(statistics) for statistics in members.batchnorm],
    )


def _member(member: nn.Module, writer: TensorWriter) -> list[NetworkSpec] | PredictorSpec:
    if isinstance(member, Predictor):
        return _predictor(member, writer)
    if isinstance(member, OnDisk):
        tensors = {name: member.tensors.get(name, own) for name, own in stored_tensors(member.network).items()}
        return [_network(member.network, tensors, writer)]
    return [_network(each, stored_tensors(each), writer) for each in networks_in(member)]


def _network(network: nn.Module, tensors: Mapping[str, Tensor], writer: TensorWriter) -> NetworkSpec:
    assert isinstance(network, Network)
    recipe = network.recipe
    if frozen := network.frozen_backbone:
        recipe = recipe | {"frozen": recipe["frozen"] | {"state": writer.put(frozen.tensors())}}
    return NetworkSpec(**recipe, masks=mask_seeds(network), state=writer.put(tensors))
