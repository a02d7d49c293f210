"""Every stored form of a data set gives the same images, and a broken one is named."""

import gzip
import hashlib
import os
import pickle
import shutil
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
import torch
from helpers import random_images, request, write_folders, write_parquet
from PIL import Image
from sklearn.datasets import load_digits
from torchvision import datasets
from torchvision.datasets import FashionMNIST

from calib_lightning.base import Resize
from calib_lightning.data import Preprocessing, make_splits
from calib_lightning.data import parquet as encoded
from calib_lightning.data.catalogue import _FASHION_CLASSES, read_run_data
from calib_lightning.data.named_sets import _digit_rows

NAMES = [f"class{label:03}" for label in range(10)]


def read(name, root, *overrides):
    return read_run_data(request(f"data={name}", f"data.root={root}", *overrides).data)


def assert_holds(source, pixels, labels):
    preprocessing = Preprocessing(*pixels.shape[1:])
    found = [(label, preprocessing.read(source, row).numpy().tobytes()) for row, label in enumerate(source.labels)]
    assert sorted(found) == sorted((label, image.tobytes()) for label, image in zip(labels, pixels, strict=True))


def write_idx(root, parts, compress=True):
    root.mkdir(parents=True, exist_ok=True)
    for prefix, (pixels, labels) in zip(("train", "t10k"), parts, strict=True):
        for kind, array in (("images", pixels[:, 0]), ("labels", labels.astype(np.uint8))):
            content = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()
            name = f"{prefix}-{kind}-idx{array.ndim}-ubyte"
            (root / (name + ".gz" * compress)).write_bytes(gzip.compress(content) if compress else content)


def write_cifar10(root, parts):
    (train, train_labels), (test, test_labels) = parts
    batches = {f"data_batch_{i + 1}": (train[i::5], train_labels[i::5]) for i in range(5)}
    files = {"batches.meta": {"label_names": NAMES}}
    for name, (pixels, labels) in (batches | {"test_batch": (test, test_labels)}).items():
        files[name] = {"data": pixels.reshape(len(pixels), -1), "labels": labels.tolist()}
    (root / "cifar-10-batches-py").mkdir(parents=True)
    for name, content in files.items():
        (root / "cifar-10-batches-py" / name).write_bytes(pickle.dumps(content, protocol=2))


def write_cifar10_archive(root, parts):
    write_cifar10(root, parts)
    with tarfile.open(root / "cifar-10-python.tar.gz", "w:gz") as tar:
        tar.add(root / "cifar-10-batches-py", "cifar-10-batches-py")
    shutil.rmtree(root / "cifar-10-batches-py")


def write_hub(root, parts):
    (pixels, labels), test = parts
    for shard in (0, 1):
        write_parquet(root / f"data/train-0000{shard}-of-00002.parquet", pixels[shard::2], labels[shard::2], NAMES)
    write_parquet(root / "data/test-00000-of-00001.parquet", *test, NAMES)


def write_parts(root, parts):
    for name, part in zip(("Train", "test"), parts, strict=True):
        write_folders(root / name, *part)


def two_parts(shape=(3, 32, 32)):
    return random_images(30, 10, shape), random_images(10, 10, shape, seed=1)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("mnist", write_idx),
        ("mnist", lambda root, parts: write_idx(root / "MNIST/raw", parts, compress=False)),
        ("fashion_mnist", lambda root, parts: write_idx(root / "FashionMNIST/raw", parts)),
        ("mnist", write_hub),
        ("cifar10", write_cifar10),
        ("cifar10", write_cifar10_archive),
        ("cifar10", write_hub),
        ("cifar10", write_parts),
        ("parquet", write_hub),
        ("folder", write_parts),
    ],
)
def test_stored_forms(tmp_path, name, write):
    parts = two_parts((1, 28, 28) if "mnist" in name else (3, 32, 32))
    write(tmp_path / "set", parts)
    stored = read(name, tmp_path / "set")
    assert_holds(stored["train"], *parts[0])
    assert_holds(stored["test"], *parts[1])


def test_cifar100_uses_the_fine_labels(tmp_path):
    pixels, labels = random_images(100, 100)
    batch = {"data": pixels.reshape(100, -1), "fine_labels": labels.tolist(), "coarse_labels": [0] * 100}
    for name, content in {"train": batch, "test": batch, "meta": {"fine_label_names": list(map(str, labels))}}.items():
        (tmp_path / name).write_bytes(pickle.dumps(content))
    assert_holds(read("cifar100", tmp_path)["test"], pixels, labels)
    write_parquet(tmp_path / "hub/train.parquet", pixels, labels, label_column="fine_label", coarse_label=labels // 5)
    assert_holds(read("cifar100", tmp_path / "hub")["train"], pixels, labels)
    with pytest.raises(ValueError, match=r"cifar10 has 10 classes, but .* has 100"):
        read("cifar10", tmp_path / "hub")


def test_a_cifar_batch_cannot_run_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    write_cifar10(tmp_path, two_parts())
    (tmp_path / "cifar-10-batches-py/test_batch").write_bytes(pickle.dumps(Trap()))
    with pytest.raises(ValueError, match="mkdir"):
        read("cifar10", tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "write", "file", "removed", "cut"),
    [
        ("mnist", write_idx, "t10k-labels-idx1-ubyte.gz", "lacks t10k-labels", "t10k-labels.* is damaged"),
        ("cifar10", write_cifar10, "cifar-10-batches-py/data_batch_3", "lack data_batch_3", "damaged"),
        ("parquet", write_hub, "data/train-00001-of-00002.parquet", "one of 2 files", "could not read"),
    ],
)
def test_a_short_or_missing_file_is_named(tmp_path, name, write, file, removed, cut):
    write(tmp_path, two_parts())
    (tmp_path / file).write_bytes((tmp_path / file).read_bytes()[:-15])
    with pytest.raises(ValueError, match=cut):
        read(name, tmp_path)
    (tmp_path / file).unlink()
    with pytest.raises(ValueError, match=removed):
        read(name, tmp_path)


def test_parquet_labels(tmp_path):
    pixels, labels = random_images(6, 2)
    write_parquet(tmp_path / "named/all.parquet", pixels, ["dog", "cat"] * 3, label_column="animal")
    with pytest.raises(ValueError, match=r"set data.label_column to one of .* img, animal"):
        read("parquet", tmp_path / "named")
    source = read("parquet", tmp_path / "named/all.parquet", "data.label_column=animal")["train"]
    assert (source.classes, source.labels.tolist()) == (["cat", "dog"], [1, 0] * 3)

    for part, column in {"train": labels, "validation": labels, "test": [-1] * 6}.items():
        write_parquet(tmp_path / f"secret/{part}.parquet", pixels, column, ["a", "b"])
    assert sorted(read("parquet", tmp_path / "secret")) == ["train", "validation"]

    for bad in (None, 2, -1):
        write_parquet(tmp_path / "bad/train.parquet", pixels, [0, 1, 0, bad, 0, 1], ["a", "b"])
        with pytest.raises(ValueError, match=f"row 3 .* has the label {bad}"):
            read("parquet", tmp_path / "bad")


def test_large_parquet_is_mapped_from_the_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(encoded, "_LARGEST_IN_MEMORY", 0)
    parts = two_parts()
    write_hub(tmp_path / "set", parts)
    for _ in range(2):
        assert_holds(read("parquet", tmp_path / "set")["train"], *parts[0])
    assert len(list(tmp_path.glob("cache/**/*.arrow"))) == 1  # The test part has not been asked for.


def test_a_spawned_worker_gets_no_copy_of_a_parquet_part(tmp_path):
    parts = two_parts()
    write_hub(tmp_path / "set", parts)
    source = read("parquet", tmp_path / "set")["train"]
    assert source.images.nbytes / 4 > len(pickle.dumps(source))
    assert_holds(pickle.loads(pickle.dumps(source)), *parts[0])


def test_folders_as_people_keep_them(tmp_path):
    pixels, labels = random_images(9, 3)
    write_folders(tmp_path / "train", pixels, labels, ["bus", "cafe\u0301", "train"])
    write_folders(tmp_path / "val", pixels[:2], [0, 1], ["caf\u00e9", "train"])
    write_folders(tmp_path / "train", pixels[:1], [0], [".ipynb_checkpoints"])
    (tmp_path / "train/bus/._0000.png").write_text("resource fork")
    (tmp_path / "train/bus/notes.txt").write_text("no image")
    (tmp_path / "train/bus/0003.png").rename(tmp_path / "train/bus/Photo 3.PNG")
    stored = read("folder", tmp_path)
    assert stored["train"].classes == ["bus", "caf\u00e9", "train"]
    assert_holds(stored["train"], pixels, labels)
    assert stored["validation"].labels.tolist() == [1, 2]  # A class that is absent moves no other's label.
    assert_holds(read("folder", tmp_path / "train")["train"], pixels, labels)  # Here "train" is a class.


def test_images_of_mixed_sizes_and_modes(tmp_path):
    for label in "ab":
        (tmp_path / label).mkdir()
        for index, mode in enumerate(["RGB", "L", "P", "RGBA", "CMYK"]):
            Image.new("L", (70 + 9 * index, 90), 102).convert(mode).save(tmp_path / label / f"{index}.tif")
        Image.fromarray(np.full((50, 40), 102 * 257, np.uint16)).save(tmp_path / label / "deep.png")
    splits = make_splits(request("data=folder", f"data.root={tmp_path}").data, torch.device("cpu"), Resize(48, 0.875))
    pixels = torch.cat([images.resident for images in (splits.train, splits.validation, splits.test)])
    assert pixels.shape == (12, 3, 48, 48)
    assert (pixels == 102).all()


@pytest.fixture
def server(tmp_path):
    """Serves `tmp_path/served` on loopback."""
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "served")) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{httpd.server_port}/"
        httpd.shutdown()


def md5(path):
    return hashlib.md5(path.read_bytes()).hexdigest()


def test_a_download_tries_each_mirror_and_happens_once(tmp_path, monkeypatch, server):
    parts = two_parts((1, 28, 28))
    write_idx(tmp_path / "served", parts)
    monkeypatch.setattr(datasets.MNIST, "mirrors", [server + "gone/", server])
    monkeypatch.setattr(datasets.MNIST, "resources", [(f.name, md5(f)) for f in (tmp_path / "served").iterdir()])
    assert_holds(read("mnist", "null")["train"], *parts[0])
    shutil.rmtree(tmp_path / "served")
    assert_holds(read("mnist", "null")["test"], *parts[1])


def test_a_failed_download_names_the_first_mirror_and_every_error(monkeypatch, server):
    monkeypatch.setattr(datasets.MNIST, "mirrors", [server + "first/", server + "last/"])
    with pytest.raises(
        ValueError, match=r"first/train\S* HTTP Error 404.*last/train\S* HTTP Error 404.* Put \S*first/"
    ):
        read("mnist", "null")


def test_a_failed_download_says_what_to_put_where(tmp_path, monkeypatch, server):
    parts, archive = two_parts(), "cifar-10-python.tar.gz"
    write_cifar10_archive(tmp_path / "served", parts)
    monkeypatch.setattr(datasets.CIFAR10, "url", server + archive)  # Its checksum is not the real archive's.
    folder = tmp_path / "cache/calib_lightning/cifar10"
    with pytest.raises(ValueError, match=f"could not download cifar10 .* Put {server}{archive} into {folder}"):
        read("cifar10", "null")
    assert not list(folder.iterdir())
    shutil.copy(tmp_path / "served" / archive, folder)
    assert_holds(read("cifar10", "null")["train"], *parts[0])


def test_what_we_know_of_named_sets_without_importing_their_libraries():
    np.testing.assert_array_equal(_digit_rows(), np.column_stack(load_digits(return_X_y=True)))
    assert FashionMNIST.classes == _FASHION_CLASSES
