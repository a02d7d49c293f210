"""Fetching the named sets, from the addresses and with the checksums that torchvision keeps."""

import http.client
import tempfile
from pathlib import Path

from filelock import FileLock
from torchvision import datasets
from torchvision.datasets.utils import download_url

from calib_lightning.base.errors import UserError, one_line
from calib_lightning.runtime.cache import cache_folder
from calib_lightning.runtime.console import log


def _files(name: str) -> list[tuple[str, str, list[str]]]:
    """Each file's name, MD5 and mirrors."""
    if name in ("mnist", "fashion_mnist"):
        idx = datasets.MNIST if name == "mnist" else datasets.FashionMNIST
        return [(file, md5, [mirror + file for mirror in idx.mirrors]) for file, md5 in idx.resources]
    cifar = datasets.CIFAR10 if name == "cifar10" else datasets.CIFAR100
    return [(cifar.filename, cifar.tgz_md5, [cifar.url])]


def download(name: str, key: str) -> Path:
    """The folder that holds the set's files, once all are there."""
    folder = cache_folder() / name
    folder.mkdir(parents=True, exist_ok=True)
    files = _files(name)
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
    """Returns every mirror's failure if none works. Only a whole, verified file gets the final name."""
    failures = []
    for url in mirrors:
        log.info("Downloading %s", url)
        try:
            with tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as scratch:
                download_url(url, scratch, path.name, md5)
                (Path(scratch) / path.name).replace(path)
            return None
        except (OSError, RuntimeError, http.client.HTTPException) as error:
            failures.append(f"{url}: {one_line(error)}")
    return "; ".join(failures)
