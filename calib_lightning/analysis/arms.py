"""Which results may be averaged, and what each is compared with.

An arm is one row of a comparison: one predictor, over runs that differ in the seed alone. If the user has named it,
they may differ in their weights file too.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from calib_lightning.analysis.labels import predictor_sort_key
from calib_lightning.base import UserError, digest, log
from calib_lightning.runs import CLEAN, IMAGES_KEY, PredictorInfo, RunFolder

_LEFT_OUT_WARNING = "%s of %s is left out: that of %s has the same settings and seed, though other weights"
_WEIGHTS_FILE_KEYS = ("model.weights", "model.weights_prefix")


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


@dataclass(frozen=True)
class ArmGroup:
    """Arms that were tested on the same images."""

    title: str
    arms: list[Arm]
    chosen: Arm | None = None  # By `report.baseline`.

    def baseline(self, arm: Arm) -> Arm | None:
        """Return the arm to compare this one with, or None if there is none or it is the baseline itself.

        That is the chosen arm. By default it is plain training with the same recipe or, failing that, the group's only
        arm of plain training.
        """
        plain = [other for other in self.arms if other.info.is_baseline]
        plain = [other for other in plain if not other.info.is_named] or plain
        candidates = [other for other in plain if other.recipe == arm.recipe]
        if not candidates and len(plain) == 1:
            candidates = plain
        baseline = self.chosen or min(candidates, key=lambda other: len(other.settings), default=None)
        return None if baseline is arm else baseline


def group_runs(runs: Iterable[RunFolder], baseline: str | None = None) -> list[ArmGroup]:
    """Return the runs' predictors as arms, grouped by test images. `baseline` is the label or the name of an arm."""
    arms: dict[str, dict[str, Arm]] = defaultdict(dict)  # By test images, then by a digest of the arm's settings.
    replicates: dict[Arm, dict[tuple[int, str], Replicate]] = defaultdict(dict)  # By arm, then by seed and weights.
    titles: dict[str, str] = {}  # By test images.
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
            shape = "×".join(map(str, about.shape[1:]))
            images = told_apart(clean.inputs, identity.test_content)
            titles[images] = f"{config['data']['name']}, {len(clean.ids):,} test images of {shape}"
            if label_column := about.recipe.get("data.label_column"):  # A sweep may be over several labels.
                titles[images] += f", labelled by {label_column!r}"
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

    title_counts = Counter(titles.values())
    groups = []
    for images in sorted(titles, key=lambda images: (titles[images], images)):
        title = titles[images]
        if title_counts[title] > 1:
            title += f" ({images[:6]})"
        labelled = _label_and_sort(list(arms[images].values()))
        groups.append(ArmGroup(title, labelled, _find_baseline(labelled, baseline)))
    if baseline is not None and not any(group.chosen for group in groups):
        labels = dict.fromkeys(arm.label for group in groups for arm in group.arms)
        raise UserError(f"report.baseline={baseline} is not one of: {'; '.join(labels)}")
    return groups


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
    # A kind or a name says most to a reader, and the digest of the images says least.
    for key in sorted(keys, key=lambda key: (key == IMAGES_KEY, not key.endswith((".kind", ".name")))):
        if count_distinct([*chosen, key]) > count_distinct(chosen):
            chosen.append(key)
    return [", ".join(f"{key}={config[key]}" for key in chosen if key in config) for config in configs]
