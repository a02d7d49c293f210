"""Which results may be averaged: those of one predictor, whose runs differ in the seed alone."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from calib_lightning.base.hashing import digest
from calib_lightning.report.style import place_of
from calib_lightning.runtime.console import log
from calib_lightning.store.records import BASELINES, CLEAN, PredictorInfo
from calib_lightning.store.run import IMAGES_KEY, RunFolder

_SAME_SETTINGS = "%s of %s is left out: that of %s has the same settings and seed, though other weights"


@dataclass(frozen=True)
class Replicate:
    run: RunFolder
    info: PredictorInfo


@dataclass(eq=False)
class Arm:
    predictor: str
    recipe: dict[str, Any]  # How its runs were trained, but for the method.
    settings: dict[str, Any]  # `method.*`
    seeds: dict[int, Replicate] = field(default_factory=dict)
    recipe_label: str = ""
    settings_label: str = ""

    @property
    def label(self) -> str:
        details = ", ".join(filter(None, (self.recipe_label, self.settings_label)))
        return f"{self.predictor} ({details})" if details else self.predictor


@dataclass(frozen=True)
class Group:
    """Arms that were tested on the same images."""

    title: str
    arms: list[Arm]

    def baseline(self, arm: Arm) -> Arm | None:
        """Plain training with the same recipe or, failing that, the group's only one."""
        plain = [each for each in self.arms if each.predictor in BASELINES]
        alike = [each for each in plain if each.recipe == arm.recipe] or (plain if len(plain) == 1 else [])
        found = min(alike, key=lambda each: len(each.settings), default=None)
        return None if found is arm else found


def group_runs(runs: Iterable[RunFolder]) -> list[Group]:
    """Where several runs hold one predictor for one seed, as they do a baseline, the most tested one counts."""
    arms: dict[str, dict[str, Arm]] = defaultdict(dict)
    titles = {}
    for run in runs:
        config, about = run.read_study(), run.records.about()
        recipe = about.recipe | {IMAGES_KEY: config[IMAGES_KEY][:6]}
        for info in run.records.variants():
            clean = run.records.load(info, CLEAN)
            shape = "×".join(map(str, about.shape[1:]))
            titles[clean.inputs] = f"{config['data']['name']}, {len(clean.ids):,} test images of {shape}"
            settings = {f"method.{key}": value for key, value in info.settings.items()}
            arm = arms[clean.inputs].setdefault(digest(info.name, recipe, settings), Arm(info.name, recipe, settings))
            known = arm.seeds.setdefault(config["seed"], new := Replicate(run, info))
            if known is not new:
                kept, dropped = sorted((known, new), key=lambda r: -len(r.run.records.conditions(r.info)))
                arm.seeds[config["seed"]] = kept
                if kept.info.digest != dropped.info.digest:
                    log.warning(_SAME_SETTINGS, info.name, dropped.run.path, kept.run.path)
    alike = list(titles.values())
    return [
        Group(title + f" ({images[:6]})" * (alike.count(title) > 1), _labelled(list(arms[images].values())))
        for images, title in sorted(titles.items(), key=lambda item: item[::-1])
    ]


def _labelled(arms: list[Arm]) -> list[Arm]:
    for arm, label in zip(arms, _telling_apart([arm.recipe for arm in arms]), strict=True):
        arm.recipe_label = label
    for name in {arm.predictor for arm in arms}:
        namesakes = [arm for arm in arms if arm.predictor == name]
        for arm, label in zip(namesakes, _telling_apart([arm.settings for arm in namesakes]), strict=True):
            arm.settings_label = label
    return sorted(arms, key=lambda arm: (arm.recipe_label, place_of(arm.predictor), arm.settings_label))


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
