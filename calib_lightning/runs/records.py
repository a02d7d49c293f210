"""Records: all that a report needs, with no model and no checkpoint."""

import base64
import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from PIL import Image
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file, save_file

from calib_lightning.base import (
    Work,
    check_format,
    damaged_file_error,
    digest,
    distributed,
    newest_format_of,
    read_json,
    replacing_atomically,
    write_json,
)
from calib_lightning.corruptions import ALL_CORRUPTIONS
from calib_lightning.runs.conditions import CLEAN, HOLDOUT, Condition
from calib_lightning.runs.predictors import PredictorInfo

_SALIENCY_FILE = "saliency/maps.safetensors"  # In a predictor's folder.
_NOT_DRAWN = ("summaries", "timings", "wandb")  # The JSON files that no figure depends on.
# The JSON files that each test set has its own copy of.
_PER_TEST_SET = ("predictors", "variants", "summaries", "attributes", "mistaken", "duplicates", "sources")


@dataclass(frozen=True)
class ImageAttributes:
    """What is known of a set's images beside their labels: their groups and slices."""

    ids: list[int] = field(default_factory=list)
    groups: list[int] | None = None  # For each of the ids, its group's number.
    slices: dict[str, list[str]] = field(default_factory=dict)  # By column, a value for each of the ids.
    warnings: list[str] = field(default_factory=list)
    settings: list[str] = field(default_factory=list)  # Those that another command needs to read the set, as typed.
    inputs: str = ""  # The `inputs` of the records that it describes.

    def groups_of(self, ids: np.ndarray) -> np.ndarray | None:
        """Return the group's number for each of the `ids` [N], or None if the images have no groups."""
        return None if self.groups is None else np.array(self.groups)[self._places(ids)]

    def slices_of(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        """Return the values of each column of slices for the `ids` [N]."""
        return {name: np.array(values, object)[self._places(ids)] for name, values in self.slices.items()}

    def _places(self, ids: np.ndarray) -> np.ndarray:
        return pd.Index(self.ids).get_indexer(ids)


@dataclass
class IdentityRecord:
    """What a run was made from beyond its settings, so that a later command can tell whether that has changed.

    What is missing here, as all of it is in a run of format 1, is taken on when it is first seen.
    """

    training_content: str | None = None  # A digest of the training images' files.
    initial_weights: list[float] | None = None  # A summary of those that were loaded, and not drawn.
    heads: list[str] | None = None  # The layers that training took for the model's head.
    code: dict[str, str] = field(default_factory=dict)  # A digest of the source of each of the user's own parts.
    # For each digest of weights, the behaviours that models with those weights have shown.
    behaviours: dict[str, list[list[float]]] = field(default_factory=dict)
    contents: dict[str, str] = field(default_factory=dict)  # The first content that was seen for a record's `inputs`.
    twins: dict[str, list[list[int]]] = field(default_factory=dict)  # What was decided about copies of images.
    first_test_set: str | None = None  # Its records are directly in records/.
    test_set: str | None = None  # The one that the report shows. If it is another, they are in test_sets/<digest>/.
    test_content: str | None = None  # A digest of that one's images alone.


@dataclass(frozen=True)
class ReportSubject:
    """What a report says of its subject."""

    title: str
    subtitle: str
    classes: list[str]
    holdout_setting: str  # The one to raise for more holdout rows.
    shape: Sequence[int] = ()  # Of an image, if there are any.
    recipe: dict[str, Any] = field(default_factory=dict)  # The training settings, but for the seed and `method.*`.
    warnings: list[str] = field(default_factory=list)  # About the data or the model, and so about every predictor.
    classes_setting: str = ""  # The one that puts the classes in the order of a model's outputs, if they may not be.
    training_counts: list[int] = field(default_factory=list)  # The training images of each class, if they are known.
    class_weights: list[float] = field(default_factory=list)  # Those of training, which are a decision's default costs.
    decision: dict[str, Any] = field(default_factory=dict)  # The settings `decision.*`.
    folds: int = 0  # Of cross-validation. The validation records then hold the out-of-fold answers.
    tests_out_of_fold: bool = False  # Whether the test images' answers are those too, for want of a test part.
    could_cross_validate: bool = False  # Whether it trains on one split, where `data.folds` would use every label.
    was_pretrained_on_holdout: bool = False  # If so, its held-out images are not new to it, and certify nothing.

    @property
    def label_names(self) -> list[str]:
        """The classes, and last a name for the label −1."""
        return [*self.classes, "(unknown to the model)"]


@dataclass(frozen=True)
class Record:
    """One predictor's outputs under one condition."""

    condition: Condition
    inputs: str  # A digest of the images and of what was done to them.
    ids: np.ndarray  # [N], rows of the stored test set
    labels: np.ndarray  # [N], −1 for outliers and for a class that the model lacks
    log_probs: np.ndarray  # [N, K]. Where only the answer's is known, [N, 1], with the label 0 if it is right.
    uncertainties: dict[str, np.ndarray]  # Each [N].
    notes: dict[str, str]  # Further columns for results.csv.
    extras: dict[str, np.ndarray] = field(default_factory=dict)  # docs/run-folder.md lists them.
    decided: np.ndarray | None = None  # [N], a decision's answers. They are derived, and never stored.

    @property
    def has_every_class(self) -> bool:
        """Whether it has every class's probability, and not only the answer's."""
        return self.log_probs.shape[1] > 1

    @property
    def correct(self) -> np.ndarray:
        """Whether each image's answer is its label, [N]. Without a decision, that is its most probable class."""
        return (self.log_probs.argmax(axis=1) if self.decided is None else self.decided) == self.labels

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Join the records of parts of one condition's images."""
        first, *others = parts
        if not others:
            return first
        return replace(
            first,
            ids=np.concatenate([part.ids for part in parts]),
            labels=np.concatenate([part.labels for part in parts]),
            log_probs=np.concatenate([part.log_probs for part in parts]),
            uncertainties={
                name: np.concatenate([part.uncertainties[name] for part in parts]) for name in first.uncertainties
            },
            extras={name: np.concatenate([part.extras[name] for part in parts]) for name in first.extras},
        )

    def select(self, rows: np.ndarray) -> Self:
        """Return the record of the images in these `rows` alone."""
        return replace(
            self,
            ids=self.ids[rows],
            labels=self.labels[rows],
            log_probs=self.log_probs[rows],
            uncertainties={name: values[rows] for name, values in self.uncertainties.items()},
            extras={name: values[rows] for name, values in self.extras.items()},
            decided=None if self.decided is None else self.decided[rows],
        )


@dataclass(frozen=True)
class Records:
    """A folder of records for each predictor and digest, and an index of the predictors that are current."""

    path: Path
    outlast_the_process: ClassVar[bool] = True  # If not, nothing else may be cached on disk either.

    def read(self, name: str) -> Any:
        """Return the content of `<name>.json`, or None if there is none."""
        path = self._json_path(name)
        return read_json(path, name) if path.exists() else None

    def write(self, name: str, content: Any) -> None:
        """Write `<name>.json`, on the first rank only."""
        if distributed.is_first():
            write_json(self._json_path(name), name, content)

    def state(self) -> str:
        """Return a digest that changes with any file here that a figure may show."""
        files = (path for path in sorted(self.path.rglob("[!.]*")) if path.is_file() and path.stem not in _NOT_DRAWN)
        return digest([(path.relative_to(self.path).as_posix(), _change_stamp(path)) for path in files])

    def identity(self) -> IdentityRecord:
        try:
            return IdentityRecord(**self.read("identity") or {})
        except TypeError as error:
            raise damaged_file_error(self._json_path("identity")) from error

    @contextmanager
    def updating_identity(self) -> Iterator[IdentityRecord]:
        """Yield the run's identity, and afterwards write it if the block has changed it."""
        identity = self.identity()
        yield identity
        if asdict(identity) != self.read("identity"):
            self.write("identity", asdict(identity))
            for cached_name in ("_test_set_folder", "_attributes"):  # The test set may now be another.
                vars(self).pop(cached_name, None)

    def describe(self, about: ReportSubject) -> None:
        """Store what the report says of its subject."""
        self.write("about", asdict(about))

    def about(self) -> ReportSubject:
        if (content := self.read("about")) is None:
            raise damaged_file_error(self.path / "about.json")
        return ReportSubject(**content)

    def attributes(self, condition: Condition) -> ImageAttributes:
        """Return the attributes of a condition's images. Attacks and generated corruptions have the clean set's."""
        is_made_of_clean = condition.attack != "none" or condition.source == "generated"
        return self._attributes.get((CLEAN if is_made_of_clean else condition).key, ImageAttributes())

    def groups(self, record: Record) -> np.ndarray | None:
        """Return the group's number for each of the record's images, [N], or None if they have no groups."""
        return self.attributes(record.condition).groups_of(record.ids)

    def describe_images(self, described: Mapping[Condition, ImageAttributes | None]) -> None:
        """Store the attributes of these conditions' images. None removes those that are stored."""
        merged = self._attributes | {condition.key: attributes for condition, attributes in described.items()}
        kept = {key: attributes for key, attributes in merged.items() if attributes}
        if kept != self._attributes:
            self.write("attributes", {key: vars(attributes) for key, attributes in kept.items()})
            vars(self)["_attributes"] = kept

    @cached_property
    def _attributes(self) -> dict[str, ImageAttributes]:
        """The stored attributes, by their condition's key."""
        return {key: ImageAttributes(**fields) for key, fields in (self.read("attributes") or {}).items()}

    def keep_mistaken(self, condition: Condition, names: dict[int, str], thumbnails: dict[int, bytes]) -> None:
        """Store the paths of the images that some predictor gets wrong, and JPEG files of those to show, by id."""
        encoded = {row: base64.b64encode(content).decode() for row, content in thumbnails.items()}
        entry = {"names": list(names.items()), "thumbnails": list(encoded.items())}
        self.write("mistaken", (self.read("mistaken") or {}) | {condition.key: entry})

    def image_names(self, condition: Condition) -> dict[int, str]:
        """Return the paths of the misclassified images, by id."""
        return dict((self.read("mistaken") or {}).get(condition.key, {}).get("names", []))

    def thumbnails(self, condition: Condition) -> dict[int, bytes]:
        """Return the JPEG files of the misclassified images that the report shows, by id."""
        stored = (self.read("mistaken") or {}).get(condition.key, {}).get("thumbnails", [])
        return {row: base64.b64decode(content) for row, content in stored}

    def predictors(self) -> list[PredictorInfo]:
        """Return the current predictors, which are those that the report shows."""
        return [PredictorInfo.from_stored(entry) for entry in self.read("predictors") or []]

    def variants(self) -> list[PredictorInfo]:
        """Return the current predictors, and those with other settings whose place they took."""
        return [PredictorInfo.from_stored(entry) for entry in self.read("variants") or self.read("predictors") or []]

    def register(self, predictors: list[PredictorInfo], alone: bool = False) -> None:
        """Make these predictors current, beside the earlier ones or else `alone`.

        Each replaces its earlier self in the index. The old records stay on disk.
        """
        new_names = {predictor.key: predictor.base_name for predictor in predictors}

        def renamed(earlier: PredictorInfo) -> PredictorInfo:
            """Make an earlier entry give up a name that a new one has taken, and follow a change of `name=`."""
            if earlier.base_name in new_names.values():
                earlier = earlier.named(earlier.key)
            return earlier.named(new_names.get(earlier.key, earlier.base_name))

        def with_new(earlier: list[PredictorInfo]) -> list[PredictorInfo]:
            return predictors if alone else [*map(renamed, earlier), *predictors]

        current = {entry.file_name: entry for entry in with_new(self.predictors())}
        variants = {digest(entry.file_name, entry.settings): entry for entry in with_new(self.variants())}
        self.write("variants", [entry.stored() for entry in variants.values()])
        self.write("predictors", [entry.stored() for entry in current.values()])

    def conditions(self, predictor: PredictorInfo) -> list[Condition]:
        """Return the conditions that it was tested under: clean first, then corruptions in the benchmark's order."""
        order = {name: place for place, name in enumerate(("clean", *ALL_CORRUPTIONS))}
        tested = (condition for condition in self._conditions(predictor) if not condition.is_split)
        return sorted(tested, key=lambda condition: (order.get(condition.shift, len(order)), condition))

    def has(self, predictor: PredictorInfo, condition: Condition, inputs: str, scores: Collection[str] = ()) -> bool:
        """Tell whether there is a record for these very `inputs`, with these uncertainty scores."""
        path = self._record_path(predictor, condition)
        if not path.exists():
            return False
        header = _read_header(path)
        if header["inputs"] != inputs:
            return False
        if condition == HOLDOUT and header["notes"].get("precision", "32-true") != "32-true":  # As release 0.1 made it.
            return False
        with safe_open(path, "numpy") as file:
            return {f"uncertainty.{name}" for name in scores} <= set(file.keys())

    def has_more(self, predictor: PredictorInfo, condition: Condition, images: int) -> bool:
        """Tell whether there is a record of more than so many test images, which a smaller one must not replace."""
        stored = self.find(predictor, condition)
        return stored is not None and len(stored.ids) > images

    def save(self, predictor: PredictorInfo, record: Record) -> None:
        arrays = {"ids": record.ids, "labels": record.labels, "log_probs": record.log_probs}
        arrays |= {f"uncertainty.{name}": values for name, values in record.uncertainties.items()}
        arrays |= record.extras
        header = {"condition": asdict(record.condition), "inputs": record.inputs, "notes": record.notes}
        _save_arrays(self._record_path(predictor, record.condition), arrays, header)

    def load(self, predictor: PredictorInfo, condition: Condition) -> Record:
        header, arrays = _load_arrays(self._record_path(predictor, condition))
        ids, labels, log_probs = (arrays.pop(name) for name in ("ids", "labels", "log_probs"))
        scores = sorted(name for name in arrays if name.startswith("uncertainty."))
        uncertainties = {name.removeprefix("uncertainty."): arrays.pop(name) for name in scores}
        return Record(condition, header["inputs"], ids, labels, log_probs, uncertainties, header["notes"], arrays)

    def find(self, predictor: PredictorInfo, condition: Condition) -> Record | None:
        """Return the predictor's record for the condition, or None if there is none."""
        return self.load(predictor, condition) if self._record_path(predictor, condition).exists() else None

    def save_example(self, condition: Condition, image: np.ndarray, predictor: PredictorInfo | None = None) -> None:
        """Keep a picture of a condition, uint8 [C, H, W], to show in the report. An attack's belongs to a predictor."""
        if not distributed.is_first():
            return
        with replacing_atomically(self._example_path(condition, predictor)) as partial:
            Image.fromarray(image[0] if len(image) == 1 else image.transpose(1, 2, 0)).save(partial, "PNG")

    def example(self, condition: Condition, predictor: PredictorInfo | None = None) -> np.ndarray | None:
        """Return the picture of a condition as uint8 [H, W] or [H, W, 3], or None if none was kept."""
        path = self._example_path(condition, predictor)
        return np.asarray(Image.open(path)) if path.exists() else None

    def save_saliency(self, predictor: PredictorInfo, arrays: dict[str, np.ndarray]) -> None:
        _save_arrays(self._folder(predictor) / _SALIENCY_FILE, arrays, {})

    def saliency(self, predictor: PredictorInfo) -> dict[str, np.ndarray] | None:
        path = self._folder(predictor) / _SALIENCY_FILE
        return _load_arrays(path)[1] if path.exists() else None

    def _conditions(self, predictor: PredictorInfo) -> Iterable[Condition]:
        """Yield each condition with a record, but for a further test set whose name now stands for other images."""
        known = self._conditions_by_file
        for path in self._folder(predictor).glob("[!.]*.safetensors"):
            if path not in known:
                known[path] = Condition(**_read_header(path)["condition"])
            condition = known[path]
            if not condition.is_test_set or _read_header(path)["inputs"] == self.attributes(condition).inputs:
                yield condition

    @cached_property
    def _conditions_by_file(self) -> dict[Path, Condition]:
        """The conditions that have been read so far. A file is named for its condition, so that never changes."""
        return {}

    def _example_path(self, condition: Condition, predictor: PredictorInfo | None) -> Path:
        return (self._folder(predictor) if predictor else self._test_set_folder) / "examples" / f"{condition.key}.png"

    def _folder(self, predictor: PredictorInfo) -> Path:
        """Return the folder of a predictor's records for the current test set."""
        return self._subfolder(self._test_set_folder, f"{predictor.file_name}-{predictor.digest}")

    def _json_path(self, name: str) -> Path:
        return (self._test_set_folder if name in _PER_TEST_SET else self.path) / f"{name}.json"

    @cached_property
    def _test_set_folder(self) -> Path:
        """The folder of the current test set's records. Those of others stay, and come back with their images."""
        identity = self.identity()
        is_first = identity.test_set in (None, identity.first_test_set)
        return self.path if is_first else self._subfolder(self.path / "test_sets", str(identity.test_set))

    def _subfolder(self, folder: Path, name: str) -> Path:
        """Return `folder / name`. The name comes from a file that may be anybody's, so it must not lead elsewhere."""
        if Path(name).name != name or name == "..":
            raise damaged_file_error(self.path)
        return folder / name

    def _record_path(self, predictor: PredictorInfo, condition: Condition) -> Path:
        return self._folder(predictor) / f"{condition.key}.safetensors"


def read_timings(records: Records) -> dict[str, Work]:
    """Return the work that each stage of the run took."""
    return {stage: Work(**work) for stage, work in (records.read("timings") or {}).items()}


def set_timing(records: Records, stage: str, work: Work) -> None:
    records.write("timings", (records.read("timings") or {}) | {stage: asdict(work)})


def add_timing(records: Records, stage: str, work: Work) -> None:
    """Add `work` to a stage's total. A stage that found everything done has passed no image, and adds nothing."""
    if work.images and distributed.is_first():
        set_timing(records, stage, read_timings(records).get(stage, Work()) + work)


def _change_stamp(path: Path) -> object:
    """Return a value that changes with the file: a digest for JSON, and else its size and time of change."""
    return digest(path.read_bytes()) if path.suffix == ".json" else (path.stat().st_size, path.stat().st_mtime_ns)


def _save_arrays(path: Path, arrays: dict[str, np.ndarray], header: dict[str, Any]) -> None:
    metadata = {"record": json.dumps({"format": newest_format_of("record"), **header})}
    with replacing_atomically(path) as partial:
        save_file({name: np.ascontiguousarray(array) for name, array in arrays.items()}, partial, metadata)


def _load_arrays(path: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return the header and the arrays of a file that `_save_arrays` wrote."""
    return _read_header(path), load_file(path)


def _read_header(path: Path) -> dict[str, Any]:
    try:
        with safe_open(path, "numpy") as file:
            header = json.loads(file.metadata()["record"])
    except (SafetensorError, KeyError, TypeError) as error:
        raise damaged_file_error(path) from error
    check_format(header.get("format"), path, "record")
    return header
