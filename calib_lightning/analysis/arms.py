"""Which results may be averaged, and what each is compared with.

An arm is one row of a comparison: one predictor, over runs that differ in the seed alone. If the user has named it,
they may differ in their weights file too.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, Self

from calib_lightning.analysis.labels import predictor_sort_key
from calib_lightning.analysis.same_images import SameImages
from calib_lightning.base import UserError, digest, log
from calib_lightning.runs import CLEAN, IMAGES_KEY, PredictorInfo, RunFolder

_LEFT_OUT_WARNING = "%s of %s is left out: that of %s has the same settings and seed, though other weights"
_WEIGHTS_FILE_KEYS = ("model.weights", "model.weights_prefix")
_CALIBRATION_KEYS = ("method.tune_on",)
_USERS_DATA = ("folder", "csv", "parquet")  # The kinds of data that are named for their place.
# What can tell two sets of test images apart. The last is the name of a run that has the set.
_TEST_IMAGE_KEYS = ("data.test_folder", "data.split_seed", "data.group_column", "data.duplicates", "data.page", "run")


@dataclass(frozen=True)
class Replicate:
    """One run's copy of an arm's predictor."""

    run: RunFolder
    info: PredictorInfo


@dataclass(eq=False)
class Arm:
    """One row of a comparison: a predictor, over runs that differ in the seed alone."""

    info: PredictorInfo  # Of its first run.
    recipe: dict[str, Any]  # How its runs were trained, but for the method.
    settings: dict[str, Any]  # `method.*`
    seeds: dict[int, Replicate] = field(default_factory=dict)
    has_seeds: bool = True  # If not, only their weights tell its runs apart, and `seeds` just numbers them.
    recipe_label: str = ""
    settings_label: str = ""

    @property
    def predictor(self) -> str:
        return self.info.name

    @property
    def label(self) -> str:
        """The predictor's name, with the settings that tell this arm from the others."""
        details = ", ".join(label for label in (self.recipe_label, self.settings_label) if label)
        return f"{self.predictor} ({details})" if details else self.predictor

    def is_version_of(self, plain: Self) -> bool:
        """Tell whether this is that uncalibrated arm, with or without a calibrator."""
        settings = {key: value for key, value in self.settings.items() if key not in _CALIBRATION_KEYS}
        plain_settings = {key: value for key, value in plain.settings.items() if key not in _CALIBRATION_KEYS}
        return (self.info.base_name, self.recipe, settings) == (plain.predictor, plain.recipe, plain_settings)

    def count_shared_settings(self, other: Self) -> int:
        return sum(other.settings.get(key) == value for key, value in self.settings.items())


@dataclass(frozen=True)
class ArmGroup:
    """Arms that were tested on the same images."""

    title: str
    arms: list[Arm]
    images: SameImages
    chosen: Arm | None = None  # By `report.baseline`.

    def baseline(self, arm: Arm) -> Arm | None:
        """Return the arm to compare this one with, or None if there is none or it is the baseline itself.

        That is the chosen arm. By default it is plain training with the same recipe or, failing that and for plain
        training itself, the group's first. It has the same calibrator, if there is such an arm other than this one.
        """
        if self.chosen:
            return None if self.chosen is arm else self.chosen
        plain = [other for other in self.arms if other.info.is_baseline]
        plain = [other for other in plain if not other.info.is_named] or plain
        if not plain:
            return None

        def plainest(recipe: dict[str, Any]) -> Arm | None:
            alike = (other for other in plain if other.recipe == recipe)
            return min(alike, key=lambda other: len(other.settings), default=None)

        baseline = plainest(arm.recipe)
        if baseline is None or arm.is_version_of(baseline):
            baseline = plainest(plain[0].recipe) or plain[0]
        if arm.info.calibrator and not arm.is_version_of(baseline):
            versions = (other for other in self.arms if other.is_version_of(baseline))
            calibrated = [other for other in versions if other.info.calibrator == arm.info.calibrator]
            # Several may have been tuned in other ways. That which is most like the arm is the fairest.
            baseline = max(calibrated, key=arm.count_shared_settings, default=baseline)
        return None if baseline is arm else baseline


def group_runs(
    runs: Iterable[RunFolder], baseline: str | None = None, predictors: Sequence[str] | None = None
) -> list[ArmGroup]:
    """Return the runs' predictors as arms, grouped by test images.

    `baseline` is the label or the name of an arm. So is each of the `predictors`, which choose and order the arms.
    """
    runs = list(runs)
    same_images = SameImages(run.records for run in runs)
    arms: dict[str, dict[str, Arm]] = defaultdict(dict)  # By test images, then by a digest of the arm's settings.
    replicates: dict[Arm, dict[tuple[int, str], Replicate]] = defaultdict(dict)  # By arm, then by seed and weights.
    sizes: dict[str, int] = {}  # By test images.
    first_contents: dict[str, str] = {}

    def told_apart(name: str, content: str | None) -> str:
        """Return the name of a set of images, or a new one if a set with other content already has that name.

        Files may differ under the same names and sizes. A run of format 1 does not record their content.
        """
        if content is None or first_contents.setdefault(name, content) == content:
            return name
        return digest(name, content)

    for run in runs:
        config = run.read_config()
        about = run.records.about()
        identity = run.records.identity()
        for info in run.records.variants():
            clean = run.records.load(info, CLEAN)
            images = same_images.name(run.records, clean)
            if page := config["data"].get("page"):  # Another page of the same files is another image.
                images = digest(images, page)
            sizes[images] = len(clean.ids)
            recipe = dict(about.recipe)
            if IMAGES_KEY in config:
                recipe[IMAGES_KEY] = told_apart(config[IMAGES_KEY], identity.training_content)[:6]
            weights = " ".join(str(recipe.pop(key, "")) for key in _WEIGHTS_FILE_KEYS) if info.is_named else ""
            settings = {f"method.{key}": value for key, value in info.settings.items()}
            if info.is_named:  # Other methods may have been given the same name.
                settings = {"method": info.method} | settings
            arm = arms[images].setdefault(digest(info.name, recipe, settings), Arm(info, recipe, settings))
            key = (0, info.digest) if "made_by" in config else (config["seed"], weights)
            replicates[arm][key] = _more_tested(replicates[arm].get(key), Replicate(run, info))
    for arm, arm_replicates in replicates.items():
        _assign_seeds(arm, arm_replicates)

    labelled = [_label_and_sort(list(by_settings.values())) for by_settings in arms.values()]
    every_arm = [arm for group_arms in labelled for arm in group_arms]
    _require_arms("report.predictors", predictors or [], every_arm)
    groups = []
    for title, group_arms in zip(_titles(labelled, list(sizes.values())), labelled, strict=True):
        if shown := _choose_arms(group_arms, predictors):
            groups.append(ArmGroup(title, shown, same_images, _find_baseline(shown, baseline)))
    _require_arms("report.baseline", [baseline] if baseline else [], [arm for group in groups for arm in group.arms])
    return sorted(groups, key=lambda group: group.title)


def _titles(groups: list[list[Arm]], sizes: list[int]) -> list[str]:
    """Return a title for each group of arms: its data, its number of images, and what tells it from its namesakes."""
    titles = []
    settings = []
    for arms, size in zip(groups, sizes, strict=True):
        runs = [replicate.run for arm in arms for replicate in arm.seeds.values()]
        first_run = min(runs, key=lambda run: "made_by" in run.read_config())  # `evaluate` knows no name for its data.
        data = first_run.read_config()["data"]
        name = PurePath(data["root"]).name if data["name"] in _USERS_DATA and data.get("root") else data["name"]
        labelled_by = f", labelled by {data['label_column']!r}" if data.get("label_column") else ""
        titles.append(f"{name}, {size:,} test images{labelled_by}")
        settings.append({f"data.{key}": value for key, value in data.items()} | {"run": first_run.path.name})
    for title in set(titles):
        places = [place for place, other in enumerate(titles) if other == title]
        told_apart = [
            {key: value for key, value in settings[place].items() if key in _TEST_IMAGE_KEYS} | {"set": number}
            for number, place in enumerate(places, 1)
        ]
        for place, label in zip(places, _distinguishing_labels(told_apart), strict=True):
            titles[place] += f" ({label})" if label else ""
    return titles


def _require_arms(setting: str, names: Sequence[str], arms: list[Arm]) -> None:
    """Refuse a name that is neither the label nor the predictor of any arm."""
    for name in names:
        if not any(name in (arm.label, arm.predictor) for arm in arms):
            raise UserError(f"{setting}={name} is not one of: {'; '.join(dict.fromkeys(arm.label for arm in arms))}")


def _choose_arms(arms: list[Arm], names: Sequence[str] | None) -> list[Arm]:
    """Return the arms that have these labels or predictors, in that order. None chooses all."""
    if names is None:
        return arms
    return list(dict.fromkeys(arm for name in names for arm in arms if name in (arm.label, arm.predictor)))


def _more_tested(earlier: Replicate | None, new: Replicate) -> Replicate:
    """Return the replicate that was tested under more conditions.

    Several runs can hold one predictor for one seed, as they do a baseline.
    """
    if earlier is None:
        return new
    kept, dropped = sorted((earlier, new), key=lambda replicate: -len(replicate.run.records.conditions(replicate.info)))
    if kept.info.digest != dropped.info.digest:
        log.warning(_LEFT_OUT_WARNING, new.info.name, dropped.run.path, kept.run.path)
    return kept


def _assign_seeds(arm: Arm, replicates: dict[tuple[int, str], Replicate]) -> None:
    """Fill `arm.seeds` from replicates keyed by seed and weights file. In a named arm, equal weights count once."""
    distinct: dict[object, tuple[int, Replicate]] = {}
    for key, replicate in sorted(replicates.items()):
        distinct.setdefault(replicate.info.digest if arm.info.is_named else key, (key[0], replicate))
    seeds, runs = zip(*distinct.values(), strict=True)
    arm.has_seeds = len(set(seeds)) == len(seeds)
    arm.seeds = dict(zip(seeds if arm.has_seeds else range(len(runs)), runs, strict=True))


def _find_baseline(arms: list[Arm], baseline: str | None) -> Arm | None:
    """Return the arm whose label, or else whose name, is `baseline`. Refuse one that fits several arms."""
    matches = [arm for arm in arms if arm.label == baseline] or [arm for arm in arms if arm.predictor == baseline]
    if len(matches) > 1:
        raise UserError(f"report.baseline={baseline} could be any of: {'; '.join(arm.label for arm in matches)}")
    return matches[0] if matches else None


def _label_and_sort(arms: list[Arm]) -> list[Arm]:
    """Label each arm with the settings that tell it apart, and return the arms in the order of the tables.

    An arm that the user has named is told apart only from others of that name.
    """
    unnamed = [arm for arm in arms if not arm.info.is_named]
    for arm, label in zip(unnamed, _distinguishing_labels([arm.recipe for arm in unnamed]), strict=True):
        arm.recipe_label = label
    for name in {arm.predictor for arm in arms}:
        namesakes = [arm for arm in arms if arm.predictor == name]
        recipe_labels = _distinguishing_labels([arm.recipe for arm in namesakes])
        settings_labels = _distinguishing_labels([arm.settings for arm in namesakes])
        for arm, recipe_label, settings_label in zip(namesakes, recipe_labels, settings_labels, strict=True):
            if arm.info.is_named:
                arm.recipe_label = recipe_label
            arm.settings_label = settings_label
    return sorted(
        arms, key=lambda arm: (arm.info.is_named, arm.recipe_label, predictor_sort_key(arm.info), arm.settings_label)
    )


def _distinguishing_labels(configs: Sequence[dict[str, Any]]) -> list[str]:
    """Return a label for each config: `key=value` for just enough keys that different configs read differently."""

    def count_distinct(keys: list[str]) -> int:
        return len({digest([config.get(key) for key in keys]) for config in configs})

    chosen: list[str] = []
    keys = dict.fromkeys(key for config in configs for key in config)

    def rank(key: str) -> tuple[bool, ...]:
        """Put first what says most to a reader: a name that all have, then any kind or name. A digest comes last."""
        is_shared_name = key.endswith(".name") and all(key in config for config in configs)
        return key == IMAGES_KEY, not is_shared_name, not key.endswith((".kind", ".name"))

    for key in sorted(keys, key=rank):
        is_backbone = key == "model.name" and count_distinct([key]) > 1
        if is_backbone or count_distinct([*chosen, key]) > count_distinct(chosen):
            chosen.append(key)
    return [", ".join(f"{key}={config[key]}" for key in chosen if key in config) for config in configs]
