"""Writing bundles: a run's own, any predictor's, and a copy that needs nothing outside its folder."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import Tensor, nn

from calib_lightning.base import VERSION, UserError, expecting_of_user_code, progress
from calib_lightning.bundles.served import READOUTS, ServedPredictor, predict_test_pattern
from calib_lightning.bundles.statistics import (
    TRAINED_ON,
    read_reference,
    read_trained_on,
    write_reference,
    write_trained_on,
)
from calib_lightning.bundles.tensors import SHARED_TENSORS_FOLDER, TensorReader, TensorWriter
from calib_lightning.data import Preprocessing
from calib_lightning.models import (
    GivenModule,
    Network,
    SideBySide,
    name_in_network,
    networks_in,
    stored_tensors,
    weights_digest,
)
from calib_lightning.monitoring import Reference
from calib_lightning.predictors import (
    Affine,
    CustomCalibrator,
    DrawnMembers,
    OnDiskMember,
    Predictor,
    Temperature,
    dropout_mask_seeds,
    without_prior_shift,
)
from calib_lightning.runs import (
    MANIFEST,
    SEPARATE_REFERENCE,
    DrawsSpec,
    Manifest,
    NetworkSpec,
    PredictorInfo,
    PredictorSpec,
    ScoreSpec,
    Thresholds,
    current_manifest,
    read_manifest,
    write_manifest,
)

# The names of the files that are written before the manifest.
_LEFT_BY_A_SAVE = re.compile(r"[0-9a-f]{16}\.safetensors|trained_on\.json")


def save(
    predictor: nn.Module,
    folder: str | os.PathLike[str],
    *,
    classes: Sequence[str] | None = None,
    shape: tuple[int, int, int] | None = None,
) -> Path:
    """Save a predictor as a bundle. Nothing is pickled: a module of your own is stored as its weights.

    Args:
        predictor: A `Bundle`, any other `Predictor`, or a module from pixels in [0, 1] to logits.
        folder: A new or empty folder.
        classes: The names of its outputs. A `Bundle` knows them already.
        shape: The channels, height and width of its images. Others are resized to it. A `Bundle` knows it already.

    Returns:
        The folder.

    Example:
        ```python
        save(calibrate(model, validation), "calibrated", classes=["cat", "dog"], shape=(3, 32, 32))
        bundle = load("calibrated", model=MyNet())
        ```
    """
    folder = Path(folder).expanduser()
    require_empty_bundle_folder(folder)
    writer = TensorWriter(folder)
    if isinstance(predictor, ServedPredictor):
        has_other_classes = classes is not None and list(classes) != predictor.classes
        if has_other_classes or (shape is not None and tuple(shape) != predictor.preprocessing.shape):
            raise UserError("a bundle keeps its own classes and shape: leave them out")
        spec = _SpecWriter(writer, len(predictor.classes)).predictor(predictor)
        manifest = predictor.manifest.model_copy(update={"predictor": spec, "files": writer.finish()})
        manifest = manifest.model_copy(update={"reference": write_reference(predictor.reference, writer)})
        write_trained_on(folder, predictor.trained_on)
    else:
        if not isinstance(predictor, Predictor):
            predictor = Predictor([predictor])
        names, preprocessing = _check_classes_and_shape(predictor, classes, shape)
        info = PredictorInfo("model", weights_digest(predictor))
        manifest = _write_predictor(info, predictor, preprocessing, names, writer)
    write_manifest(folder, manifest)  # It comes last, so that a half-written bundle is never taken for one.
    return folder


def save_bundles(
    folder: Path,
    predictors: Sequence[tuple[PredictorInfo, Predictor]],
    preprocessing: Preprocessing,
    classes: list[str],
    references: Mapping[str, Reference] | None = None,
    trained_on: np.ndarray | None = None,
    thresholds: Mapping[str, Thresholds] | None = None,
) -> None:
    """Save a run's predictors, whose bundles share their tensors. A bundle that is already current stays as it is.

    `references` are by each predictor's key, and `thresholds` by its name. `trained_on` has the digests of the training
    images' files.
    """
    writer = TensorWriter(folder / SHARED_TENSORS_FOLDER)
    for info, predictor in progress(predictors, "Saving bundles", unit="predictor"):
        if trained_on is not None:
            write_trained_on(folder / info.name, trained_on)
        manifest = stored = current_manifest(folder / info.name, info.digest)
        if manifest is None or not writer.holds(manifest.files):
            manifest = _write_predictor(info, predictor, preprocessing, classes, writer)
            if thresholds:
                manifest = manifest.model_copy(update=thresholds[info.name]._asdict())
        if reference := write_reference((references or {}).get(info.key), writer):
            manifest = manifest.model_copy(update={"reference": reference})
        if manifest != stored:
            write_manifest(folder / info.name, manifest)
    _remove_renamed_bundles(folder, [info for info, _ in predictors])
    _remove_unused_tensors(folder)


def export_folder(bundle: Path, out: Path) -> None:
    """Copy a bundle with only the tensors that it uses. It is not loaded, so none of its code runs."""
    manifest = read_manifest(bundle)
    reader = TensorReader(bundle, manifest.files)
    writer = TensorWriter(out)
    reference = read_reference(bundle, manifest)
    require_empty_bundle_folder(out)
    for state in progress(list(manifest.predictor.states()), "Exporting", unit="part"):
        writer.put(reader.get(state))
    manifest = manifest.model_copy(update={"files": writer.finish()})
    write_trained_on(out, read_trained_on(bundle))
    write_manifest(out, manifest.model_copy(update={"reference": write_reference(reference, writer)}))


def require_empty_bundle_folder(out: Path) -> None:
    """Refuse a folder that holds anything but what an interrupted save has left."""
    if out.is_file() or any(not _LEFT_BY_A_SAVE.fullmatch(path.name) for path in out.glob("[!.]*")):
        raise UserError(f"{out} is not empty: choose another out=")


def _check_classes_and_shape(
    predictor: Predictor, classes: Sequence[str] | None, shape: tuple[int, int, int] | None
) -> tuple[list[str], Preprocessing]:
    """Return the class names and the preprocessing that a caller has given, once the predictor is seen to fit them."""
    if classes is None or shape is None or len(shape) != 3 or shape[0] not in (1, 3):
        raise UserError("give classes=, the names of its outputs, and shape=(1 or 3, height, width)")
    preprocessing = Preprocessing(*shape, squash=True)
    with expecting_of_user_code(f"the predictor must take pixels {[1, *shape]}"):
        output_count = len(predict_test_pattern(predictor, preprocessing))
    names = [str(name) for name in classes]
    if not output_count == len(names) == len(set(names)):
        raise UserError(f"the predictor has {output_count} classes, and classes= has {len(set(names))} different names")
    return names, preprocessing


def _write_predictor(
    info: PredictorInfo, predictor: Predictor, preprocessing: Preprocessing, classes: list[str], writer: TensorWriter
) -> Manifest:
    """Write the predictor's tensors, and return the manifest that names them."""
    spec = _SpecWriter(writer, len(classes)).predictor(predictor)
    return Manifest(
        release=VERSION,
        name=info.name,
        digest=info.digest,
        facts=info.metadata,
        frame=preprocessing.stored() | {"page": preprocessing.page},
        classes=classes,
        files=writer.finish(),
        check=predict_test_pattern(predictor, preprocessing).tolist(),
        predictor=spec,
    )


def _remove_renamed_bundles(folder: Path, current: list[PredictorInfo]) -> None:
    """Remove each bundle that is now under another name, since it would keep old thresholds under its old one."""
    current_folders = {info.digest: folder / info.name for info in current}
    for bundle in [path.parent for path in folder.glob(f"*/{MANIFEST}")]:
        with suppress(UserError, OSError):  # It cannot be read, or the user has put something else beside it.
            manifest = read_manifest(bundle)
            if manifest.name == bundle.name and not bundle.samefile(current_folders.get(manifest.digest, bundle)):
                for name in (MANIFEST, SEPARATE_REFERENCE, TRAINED_ON):
                    (bundle / name).unlink(missing_ok=True)
                bundle.rmdir()


def _remove_unused_tensors(folder: Path) -> None:
    """Remove the shared files of tensors that no bundle in the folder names."""
    with suppress(UserError):  # A bundle that cannot be read may need any of them.
        manifests = [read_manifest(path.parent) for path in folder.glob(f"*/{MANIFEST}")]
        needed = {file for manifest in manifests for file in manifest.files}
        needed |= {file for manifest in manifests if manifest.reference for file in manifest.reference.files}
        for path in (folder / SHARED_TENSORS_FOLDER).glob("[0-9a-f]" * 16 + ".safetensors"):
            if path.name not in needed:
                path.unlink()


@dataclass(frozen=True)
class _SpecWriter:
    """A writer of a predictor's parts. Each method stores a part's tensors, and returns its spec for the manifest."""

    writer: TensorWriter
    class_count: int

    def predictor(self, predictor: Predictor) -> PredictorSpec:
        """Store a predictor, or refuse one that has a part which a bundle cannot hold."""
        members, readout = predictor.members, predictor.readout
        readout_name = next((name for name, kind in READOUTS.items() if type(readout) is kind), None)
        if readout_name is None or type(predictor).forward not in (Predictor.forward, ServedPredictor.forward):
            raise UserError("a bundle cannot hold a readout or a forward pass of your own: wrap it in an nn.Sequential")
        calibrator = (
            without_prior_shift(readout.calibrator) if isinstance(predictor, ServedPredictor) else readout.calibrator
        )
        if type(calibrator) not in (nn.Identity, Temperature, Affine, CustomCalibrator):
            raise UserError(
                "a bundle holds only the temperature, vector and dirichlet calibrators, and those of a _target_"
            )
        specs = (
            self._draws(members) if isinstance(members, DrawnMembers) else [self._member(member) for member in members]
        )
        return PredictorSpec.model_validate(
            {
                "members": specs,
                "differ_only_in": getattr(members, "head", None),
                "readout": readout_name,
                "evidence": getattr(readout, "evidence", None),
                "calibrator": self.writer.put(calibrator.state_dict()),
                "mirrors": members.mirrors,
                "custom_calibrator": getattr(calibrator, "config", None),
                "scores": {
                    name: ScoreSpec(config=score.config, state=self.writer.put(score.state()))
                    for name, score in predictor.custom_scores.items()
                },
            }
        )

    def _draws(self, members: DrawnMembers) -> DrawsSpec:
        """Store drawn members as their posterior and seeds, with each one's BatchNorm statistics."""
        draws = members.draws
        posterior = draws.posterior
        covered = {name_in_network(name) for name in posterior.layout}
        uncovered = {name: tensor for name, tensor in stored_tensors(draws.network).items() if name not in covered}
        moments = {"mean": posterior.mean, "std": posterior.std, "deviations": posterior.deviations}
        return DrawsSpec(
            network=self._network(draws.network, uncovered),
            layout=posterior.layout,
            observations=posterior.count,
            posterior=self.writer.put(moments),
            scale=draws.scale,
            diagonal_scale=draws.diagonal_scale,
            seeds=draws.seeds,
            batchnorm=[self.writer.put(statistics) for statistics in members.batchnorm],
        )

    def _member(self, member: nn.Module) -> list[NetworkSpec] | PredictorSpec:
        """Store one member: a predictor, or the networks that it consists of."""
        if isinstance(member, Predictor):
            return self.predictor(member)
        if isinstance(member, OnDiskMember):
            shared = stored_tensors(member.network)
            return [self._network(member.network, {name: member.tensors.get(name, shared[name]) for name in shared})]
        if not isinstance(member, Network | SideBySide):
            member = Network(member, mean=[0.0], std=[1.0])
        return [self._network(network, stored_tensors(network)) for network in networks_in(member)]

    def _network(self, network: nn.Module, tensors: Mapping[str, Tensor]) -> NetworkSpec:
        """Store these `tensors` of a network, and any frozen backbone, with the recipe for its architecture."""
        assert isinstance(network, Network)
        recipe = network.recipe or {
            "model": GivenModule.of(network.backbone).blueprint(),
            "outputs": self.class_count,
            "channels": len(network.mean),
        }
        if frozen := network.frozen_backbone:
            recipe = recipe | {"frozen": recipe["frozen"] | {"state": self.writer.put(frozen.tensors())}}
        return NetworkSpec(**recipe, masks=dropout_mask_seeds(network), state=self.writer.put(tensors))
