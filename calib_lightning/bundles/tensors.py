"""Tensors in safetensors files, each stored once under the digest of its content."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from calib_lightning.base import UserError, damaged_bundle_error, digest, replacing_atomically
from calib_lightning.runs import TensorDigests

SHARED_TENSORS_FOLDER = "_shared"  # The folder, beside a run's bundles, that holds the files of them all.
_FILE_BYTES = 2**30  # Once this much is waiting, it is written as one file.


class TensorWriter:
    """A writer that adds to a folder the tensors that it does not hold yet."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[str, str] = {}  # The name of the file that holds each digest.
        self._waiting: dict[str, Tensor] = {}  # By digest, the tensors that no file holds yet.
        self._used: set[str] = set()  # The digests that were put since the last `finish`.
        self._digests = WeakIdKeyDictionary()  # By tensor. Members share tensors, which are then hashed once.
        for path in folder.glob("[!.]*.safetensors"):
            with suppress(SafetensorError):  # What a damaged file held is written again.
                self._files |= dict.fromkeys(_digests_in(path), path.name)

    def holds(self, files: Iterable[str]) -> bool:
        """Tell whether the folder has all of these files, and can read them."""
        return set(files) <= set(self._files.values())

    def put(self, tensors: Mapping[str, Tensor]) -> TensorDigests:
        """Add tensors, and return each one's digest by name. They may not be on disk until `finish`."""
        state = {name: self._put_one(tensor) for name, tensor in tensors.items()}
        self._used.update(state.values())
        if sum(tensor.nbytes for tensor in self._waiting.values()) > _FILE_BYTES:
            self._write_waiting()
        return state

    def finish(self) -> list[str]:
        """Write what is waiting, and return the names of the files that hold what was put since the last call."""
        self._write_waiting()
        files = sorted({self._files[key] for key in self._used})
        self._used = set()
        return files

    def _put_one(self, tensor: Tensor) -> str:
        """Return a tensor's digest, and queue it for writing unless a file holds it."""
        if tensor not in self._digests:
            on_cpu = tensor.detach().cpu().contiguous()
            key = _tensor_digest(on_cpu)
            self._digests[tensor] = key
            if key not in self._files:
                self._waiting[key] = on_cpu
        return self._digests[tensor]

    def _write_waiting(self) -> None:
        if self._waiting:
            file = f"{digest(sorted(self._waiting))}.safetensors"
            with replacing_atomically(self._folder / file) as partial:
                save_file(self._waiting, partial)
            self._files |= dict.fromkeys(self._waiting, file)
            self._waiting = {}


class TensorReader:
    """A reader of a bundle's tensors, from its own folder or its run's shared one."""

    def __init__(self, bundle: Path, files: Iterable[str]) -> None:
        self._bundle = bundle
        self._paths: dict[str, Path] = {}  # The file that holds each digest.
        for file in files:
            path = _find_file(bundle, file)
            try:
                self._paths |= dict.fromkeys(_digests_in(path), path)
            except SafetensorError as error:
                raise damaged_bundle_error(path) from error

    def get(self, state: TensorDigests) -> dict[str, Tensor]:
        """Read the tensors whose digests a `state` has, by name. Refuse any that is missing or differs from its own."""
        wanted = set(state.values())
        if not wanted <= self._paths.keys():
            raise damaged_bundle_error(self._bundle)
        by_digest: dict[str, Tensor] = {}
        for path in {self._paths[key] for key in state.values()}:
            with safe_open(path, "pt") as file:
                in_file = {key: file.get_tensor(key) for key in wanted if self._paths[key] == path}
            if any(_tensor_digest(tensor) != key for key, tensor in in_file.items()):
                raise damaged_bundle_error(path)
            by_digest |= in_file
        return {name: by_digest[key] for name, key in state.items()}


def _find_file(bundle: Path, file: str) -> Path:
    """Return the path of a file of tensors, in the bundle's folder or else in its run's shared one."""
    for path in (bundle / file, bundle.resolve().parent / SHARED_TENSORS_FOLDER / file):
        if path.is_file():
            return path
    raise UserError(
        f"{bundle} lacks its weights {file}, which are not in ../{SHARED_TENSORS_FOLDER} either: "
        "task=export makes a copy of a run's bundle that stands alone"
    )


def _tensor_digest(tensor: Tensor) -> str:
    """Return the key that a tensor is stored under: a digest of its type, shape and bytes."""
    return digest(str(tensor.dtype), list(tensor.shape), tensor.reshape(-1).view(torch.uint8).numpy())


def _digests_in(path: Path) -> list[str]:
    """Return the keys of the tensors in a file, without reading the tensors."""
    with safe_open(path, "pt") as file:
        return list(file.keys())
