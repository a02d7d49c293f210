"""Which results may be averaged, and what each is compared with.

An arm is one row of a comparison: one predictor, over runs that differ in the seed alone. If the user has named it,
they may differ in their weights file too.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from calib_lightning.analysis.labels import place_of
from calib_lightning.base import UserError, digest, log
from calib_lightning.runs import CLEAN, IMAGES_KEY, PredictorInfo, RunFolder

_SAME_SETTINGS = "%s of %s is left out: that of %s has the same settings and seed, though other weights"
_WEIGHTS_FILE = ("model.weights", "model.weights_prefix")


@dataclass(frozen=True)
class Replicate:
    run: RunFolder
    info: PredictorInfo


@dataclass(eq=False)
class Arm:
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
        details = ", ".join(filter(None, (self.recipe_label, self.settings_label)))
        return f"{self.predictor} ({details})" if details else self.predictor


@dataclass(frozen=True)
class Group:
    """Arms that were tested on the same images."""

    title: str
    arms: list[Arm]
    chosen: Arm | None = None  # By `report.baseline`.

    def baseline(self, arm: Arm) -> Arm | None:
        """The chosen one. By default, plain training with the same recipe or, failing that, the group's only one."""
        plain = [each for each in self.arms if each.info.is_baseline]
        plain = [each for each in plain if not each.info.is_named] or plain
        alike = [each for each in plain if each.recipe == arm.recipe] or (plain if len(plain) == 1 else [])
        found = self.chosen or min(alike, key=lambda each: len(each.settings), default=None)
        return None if found is arm else found


def group_runs(runs: Iterable[RunFolder], baseline: str | None = None) -> list[Group]:
    """The runs' predictors as arms, by test images. `baseline` is the label or the name of an arm."""
    arms: dict[str, dict[str, Arm]] = defaultdict(dict)
    replicates: dict[Arm, dict[tuple[int, str], Replicate]] = defaultdict(dict)
    titles: dict[str, str] = {}
    contents: dict[str, str] = {}

    def told_apart(name: str, content: str | None) -> str:
        """Files may differ under the same names and sizes. A run of format 1 does not say."""
        return name if content is None or contents.setdefault(name, content) == content else digest(name, content)

    for run in runs:
        config, about, identity = run.read_config(), run.records.about(), run.records.identity()
        for info in run.records.variants():
            clean, shape = run.records.load(info, CLEAN), "×".join(map(str, about.shape[1:]))
            images = told_apart(clean.inputs, identity.test_content)
            titles[images] = f"{config['data']['name']}, {len(clean.ids):,} test images of {shape}"
            recipe = dict(about.recipe)
            if IMAGES_KEY in config:
                recipe[IMAGES_KEY] = told_apart(config[IMAGES_KEY], identity.training_content)[:6]
            weights = " ".join(str(recipe.pop(key, "")) for key in _WEIGHTS_FILE) if info.is_named else ""
            settings = {f"method.{key}": value for key, value in info.settings.items()}
            if info.is_named:  # Other methods may have been given the same name.
                settings = {"method": info.method} | settings
            arm = arms[images].setdefault(digest(info.name, recipe, settings), Arm(info, recipe, settings))
            key = (0, info.digest) if "made_by" in config else (config["seed"], weights)
            replicates[arm][key] = _more_tested(replicates[arm].get(key), Replicate(run, info))
    for arm, found in replicates.items():
        _number(arm, found)

    alike, groups = list(titles.values()), []
    for images, title in sorted(titles.items(), key=lambda item: item[::-1]):
        labelled = _labelled(list(arms[images].values()))
        groups.append(Group(title + f" ({images[:6]})" * (alike.count(title) > 1), labelled, _find(labelled, baseline)))
    if baseline is not None and not any(group.chosen for group in groups):
        labels = dict.fromkeys(arm.label for group in groups for arm in group.arms)
        raise UserError(f"report.baseline={baseline} is not one of: {'; '.join(labels)}")
    return groups


def _more_tested(known: Replicate | None, new: Replicate) -> Replicate:
    """Several runs can hold one predictor for one seed, as they do a baseline."""
    if known is None:
        return new
    kept, dropped = sorted((known, new), key=lambda each: -len(each.run.records.conditions(each.info)))
    if kept.info.digest != dropped.info.digest:
        log.warning(_SAME_SETTINGS, new.info.name, dropped.run.path, kept.run.path)
    return kept


def _number(arm: Arm, replicates: dict[tuple[int, str], Replicate]) -> None:
    """Gives the arm its runs, from those by seed and weights file. Under a name, the same weights count once."""
    distinct: dict[object, tuple[int, Replicate]] = {}
    for key, each in sorted(replicates.items()):
        distinct.setdefault(each.info.digest if arm.info.is_named else key, (key[0], each))
    seeds, runs = zip(*distinct.values(), strict=True)
    arm.has_seeds = len(set(seeds)) == len(seeds)
    arm.seeds = dict(zip(seeds if arm.has_seeds else range(len(runs)), runs, strict=True))


def _find(arms: list[Arm], baseline: str | None) -> Arm | None:
    found = [arm for arm in arms if arm.label == baseline] or [arm for arm in arms if arm.predictor == baseline]
    if len(found) > 1:
        raise UserError(f"report.baseline={baseline} could be any of: {'; '.join(arm.label for arm in found)}")
    return found[0] if found else None


def _labelled(arms: list[Arm]) -> list[Arm]:
    """An arm that the user has named is told apart only from others of that name."""
    unnamed = [arm for arm in arms if not arm.info.is_named]
    for arm, label in zip(unnamed, _telling_apart([arm.recipe for arm in unnamed]), strict=True):
        arm.recipe_label = label
    for name in {arm.predictor for arm in arms}:
        namesakes = [arm for arm in arms if arm.predictor == name]
        recipes, settings = (
            _telling_apart([getattr(arm, part) for arm in namesakes]) for part in ("recipe", "settings")
        )
        for arm, recipe_label, settings_label in zip(namesakes, recipes, settings, strict=True):
            arm.recipe_label = recipe_label if arm.info.is_named else arm.recipe_label
            arm.settings_label = settings_label
    return sorted(arms, key=lambda arm: (arm.info.is_named, arm.recipe_label, place_of(arm.info), arm.settings_label))


def _telling_apart(settings: Sequence[dict[str, Any]]) -> list[str]:
    """For each, `key=value` for just enough keys that different ones read differently."""

    def kinds(keys: list[str]) -> int:
        return len({digest([each.get(key) for key in keys]) for each in settings})

    chosen: list[str] = []
    keys = dict.fromkeys(key for each in settings for key in each)
    for key in sorted(keys, key=lambda key: (key == IMAGES_KEY, not key.endswith((".kind", ".name")))):
        if kinds([*chosen, key]) > kinds(chosen):
            chosen.append(key)
    return [", ".join(f"{key}={each[key]}" for key in chosen if key in each) for each in settings]
