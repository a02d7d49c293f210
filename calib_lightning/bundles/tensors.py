"""Tensors in safetensors files, each stored once under the digest of its content."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from calib_lightning.base import UserError, digest, replacing
from calib_lightning.runs import State

SHARED = "_shared"  # The folder, beside a run's bundles, that holds the files of them all.
_FILE_BYTES = 2**30


def _digest(tensor: Tensor) -> str:
    return digest(str(tensor.dtype), list(tensor.shape), tensor.reshape(-1).view(torch.uint8).numpy())


def _names_in(path: Path) -> list[str]:
    with safe_open(path, "pt") as file:
        return list(file.keys())


class TensorWriter:
    """Adds to a folder the tensors that it does not hold yet."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[str, str] = {}
        self._waiting: dict[str, Tensor] = {}
        self._used: set[str] = set()
        self._seen = WeakIdKeyDictionary()  # Members share tensors, which are then hashed once.
        for path in folder.glob("[!.]*.safetensors"):
            with suppress(SafetensorError):  # What a damaged file held is written again.
                self._files |= dict.fromkeys(_names_in(path), path.name)

    def holds(self, files: Iterable[str]) -> bool:
        return set(files) <= set(self._files.values())

    def put(self, tensors: Mapping[str, Tensor]) -> State:
        state = {name: self._put(tensor) for name, tensor in tensors.items()}
        self._used.update(state.values())
        if sum(tensor.nbytes for tensor in self._waiting.values()) > _FILE_BYTES:
            self._write()
        return state

    def finish(self) -> list[str]:
        """The files that hold what was put since the last call."""
        self._write()
        files, self._used = sorted({self._files[name] for name in self._used}), set()
        return files

    def _put(self, tensor: Tensor) -> str:
        if tensor not in self._seen:
            plain = tensor.detach().cpu().contiguous()
            self._seen[tensor] = name = _digest(plain)
            if name not in self._files:
                self._waiting[name] = plain
        return self._seen[tensor]

    def _write(self) -> None:
        if self._waiting:
            file = f"{digest(sorted(self._waiting))}.safetensors"
            with replacing(self._folder / file) as partial:
                save_file(self._waiting, partial)
            self._files |= dict.fromkeys(self._waiting, file)
            self._waiting = {}


class TensorReader:
    """A bundle's tensors, from its own folder or its run's shared one. Each is checked against its digest."""

    def __init__(self, bundle: Path, files: Iterable[str]) -> None:
        self._paths: dict[str, Path] = {}
        for file in files:
            places = bundle / file, bundle.resolve().parent / SHARED / file
            if (path := next(filter(Path.is_file, places), None)) is None:
                raise UserError(
                    f"{bundle} lacks its weights {file}, which are not in ../{SHARED} either: "
                    "task=export makes a copy of a run's bundle that stands alone"
                )
            try:
                self._paths |= dict.fromkeys(_names_in(path), path)
            except SafetensorError as error:
                raise _damaged(path) from error
        self._bundle = bundle

    def get(self, state: State) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        if not self._paths.keys() >= set(state.values()):
            raise _damaged(self._bundle)
        for path in {self._paths[name] for name in state.values()}:
            with safe_open(path, "pt") as file:
                found = {name: file.get_tensor(name) for name in set(state.values()) if self._paths[name] == path}
            if any(_digest(tensor) != name for name, tensor in found.items()):
                raise _damaged(path)
            tensors |= found
        return {key: tensors[name] for key, name in state.items()}


def _damaged(path: Path) -> UserError:
    return UserError(f"{path} is cut short or damaged: copy the bundle again")
