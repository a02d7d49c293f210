"""The named sets: fetching them, and reading scikit-learn's digits, IDX files and CIFAR's batches."""

import gzip
import http.client
import importlib.util
import pickle
import tarfile
import tempfile
import zlib
from functools import cache
from pathlib import Path
from typing import IO, Any

import numpy as np
from filelock import FileLock

from calib_lightning.base import UserError, cache_folder, error_in_one_line, log
from calib_lightning.data.sources import ArraySource, DatasetParts

_DAMAGED_FILE_ERRORS = (OSError, EOFError, ValueError, zlib.error, tarfile.TarError, pickle.UnpicklingError)
# By the number of classes: the files of the training set, of the test set and of the class names, and the labels' key.
_CIFAR_FILES = {
    10: ([f"data_batch_{index}" for index in range(1, 6)], ["test_batch"], "batches.meta", "label"),
    100: (["train"], ["test"], "meta", "fine_label"),
}


def read_digits() -> DatasetParts:
    """Return scikit-learn's digits, enlarged from 8 × 8 to 32 × 32 pixels, as one part."""
    return {"train": _digits()}


@cache
def _digits() -> ArraySource:
    import torch  # The settings of `data=` are checked before it is imported.

    rows = _digit_rows()
    small = torch.from_numpy(rows[:, :-1].reshape(-1, 1, 8, 8)) * (255 / 16)
    pixels = torch.nn.functional.interpolate(small, size=32, mode="bilinear").round().to(torch.uint8).numpy()
    return ArraySource(rows[:, -1].astype(np.int64), [str(digit) for digit in range(10)], pixels)


def _digit_rows() -> np.ndarray:
    """Return each digit's 64 pixels and its label, [N, 65], from scikit-learn's file. Its import takes a second."""
    package = importlib.util.find_spec("sklearn")
    path = Path(str(package and package.origin)).parent / "datasets/data/digits.csv.gz"
    if path.exists():
        return np.loadtxt(path, delimiter=",")
    from sklearn.datasets import load_digits

    return np.column_stack(load_digits(return_X_y=True))


def read_idx(root: Path, classes: list[str]) -> DatasetParts | None:
    """Read MNIST's four IDX files, gzipped or not. Return None if the folder has none of them."""
    if not any(root.glob("*idx[13]-ubyte*")):
        return None
    dataset: DatasetParts = {}
    for part, prefix in (("train", "train"), ("test", "t10k")):
        pixels = _idx_array(root, f"{prefix}-images", 3)
        labels = _idx_array(root, f"{prefix}-labels", 1)
        if len(pixels) != len(labels):
            raise UserError(f"the {prefix} files in {root} have {len(pixels)} images but {len(labels)} labels")
        dataset[part] = ArraySource(labels.astype(np.int64), classes, pixels[:, None])
    return dataset


def _idx_array(root: Path, stem: str, dimensions: int) -> np.ndarray:
    """Read one IDX file: four bytes of magic number, a big-endian length for each dimension, and the values."""
    names = [f"{stem}{separator}idx{dimensions}-ubyte{suffix}" for suffix in (".gz", "") for separator in "-."]
    path = next((root / name for name in names if (root / name).is_file()), None)
    if path is None:
        raise UserError(f"{root} lacks {names[0]}")
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        shape = np.frombuffer(content, ">u4", count=dimensions, offset=4)
        return np.frombuffer(content, np.uint8, offset=4 + 4 * dimensions).reshape(shape)
    except _DAMAGED_FILE_ERRORS as error:
        raise UserError(f"{path} is damaged: {error_in_one_line(error)}") from error


class _ArrayUnpickler(pickle.Unpickler):
    """A reader of CIFAR's pickled batches that builds NumPy arrays, and refuses to run anything else."""

    def find_class(self, module: str, name: str) -> Any:
        is_array = module.split(".")[0] == "numpy" and name in ("_reconstruct", "_frombuffer", "ndarray", "dtype")
        if is_array or (module, name) == ("_codecs", "encode"):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it names {module}.{name}, which a CIFAR batch does not")


def read_cifar(root: Path, classes: int) -> DatasetParts | None:
    """Read the "python version" of CIFAR-10 or CIFAR-100, unpacked or as its archive. Return None if it is absent."""
    train_files, test_files, names_file, label_key = _CIFAR_FILES[classes]
    wanted = [*train_files, *test_files, names_file]
    archive = root / f"cifar-{classes}-python.tar.gz"

    def unpickle(file: IO[bytes] | None) -> dict[str, Any]:
        assert file is not None
        with file:
            return _ArrayUnpickler(file, encoding="latin1").load()

    try:
        if (root / names_file).is_file():
            files = {name: unpickle((root / name).open("rb")) for name in wanted if (root / name).is_file()}
        elif archive.is_file():
            with tarfile.open(archive) as tar:
                members = (member for member in tar if member.isfile() and Path(member.name).name in wanted)
                files = {Path(member.name).name: unpickle(tar.extractfile(member)) for member in members}
        else:
            return None
    except _DAMAGED_FILE_ERRORS as error:
        raise UserError(f"the CIFAR-{classes} files in {root} are damaged: {error_in_one_line(error)}") from error
    if missing := [name for name in wanted if name not in files]:
        raise UserError(f"the CIFAR-{classes} files in {root} lack {', '.join(missing)}")
    return {
        part: ArraySource(
            np.concatenate([files[name][f"{label_key}s"] for name in names]).astype(np.int64),
            list(files[names_file][f"{label_key}_names"]),
            np.concatenate([files[name]["data"] for name in names]).reshape(-1, 3, 32, 32),
        )
        for part, names in (("train", train_files), ("test", test_files))
    }


def _files_to_download(name: str) -> list[tuple[str, str, list[str]]]:
    """Return the name, MD5 and mirrors of each of a named set's files."""
    from torchvision import datasets  # It takes seconds to import.

    if name in ("mnist", "fashion_mnist"):
        idx = datasets.MNIST if name == "mnist" else datasets.FashionMNIST
        return [(file, md5, [mirror + file for mirror in idx.mirrors]) for file, md5 in idx.resources]
    cifar = datasets.CIFAR10 if name == "cifar10" else datasets.CIFAR100
    return [(cifar.filename, cifar.tgz_md5, [cifar.url])]


def download_named_set(name: str, key: str) -> Path:
    """Download those of a named set's files that the cache lacks, and return their folder.

    `key` is the group of settings that messages name.
    """
    folder = cache_folder() / name
    folder.mkdir(parents=True, exist_ok=True)
    files = _files_to_download(name)
    for file, md5, mirrors in files:
        with FileLock(folder.with_suffix(".lock")):  # Jobs that start together download once.
            failure = None if (folder / file).exists() else _fetch(mirrors, md5, folder / file)
        if failure:
            missing = " ".join(urls[0] for other, _, urls in files if not (folder / other).exists())
            raise UserError(
                f"could not download {name} ({failure}). Put {missing} into {folder}, or pass {key}.root= for a copy"
            )
    return folder


def _fetch(mirrors: list[str], md5: str, path: Path) -> str | None:
    """Download a file from the first mirror that works. Return None, or every mirror's failure if none does.

    Only a whole, verified file gets the final name.
    """
    from torchvision.datasets.utils import download_url

    failures = []
    for url in mirrors:
        log.info("Downloading %s", url)
        try:
            with tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as scratch:
                download_url(url, scratch, path.name, md5)
                (Path(scratch) / path.name).replace(path)
            return None
        except (OSError, RuntimeError, http.client.HTTPException) as error:
            failures.append(f"{url}: {error_in_one_line(error)}")
    return "; ".join(failures)
