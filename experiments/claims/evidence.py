"""What the studies share: scores from a folder of runs, and the rule that turns an interval into a verdict."""

import argparse
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy import stats

from calib_lightning.analysis import Arm, budget_label, group_runs
from calib_lightning.analysis.scores import score_group
from calib_lightning.corruptions import COMMON_CORRUPTIONS, SEVERITIES
from calib_lightning.metrics import HEADLINE_METRICS, paired_difference
from calib_lightning.report.figures import figure_style
from calib_lightning.runs import CLEAN, Condition, find_runs

RESAMPLES = 1000
Row = dict[str, Any]
Claimed = Literal["lower", "higher"]


@dataclass(frozen=True)
class Where:
    """Conditions to take the mean over. A predictor that lacks one of them has no score here."""

    name: str
    includes: Callable[[Condition], bool]


def at_severity(severity: int) -> Where:
    return Where(f"severity {severity}", lambda each: each.shift in COMMON_CORRUPTIONS and each.severity == severity)


def attacked(attack: str, budget: float) -> Where:
    name = f"{attack} {budget_label(budget)}"
    return Where(name, lambda each: (each.attack, each.epsilon, each.threat) == (attack, budget, "white_box"))


ON_CLEAN = Where("clean", lambda each: each == CLEAN)
ON_CORRUPTED = Where("corrupted", lambda each: each.shift in COMMON_CORRUPTIONS)
BY_SEVERITY = [ON_CLEAN, *map(at_severity, SEVERITIES)]


def verdict(low: float, high: float, claimed: Claimed) -> str:
    """Of the claim that an effect is lower, or higher, than zero."""
    if not (low > 0 or high < 0):
        return "cannot tell"
    return "holds" if (high < 0) == (claimed == "lower") else "does not hold"


def better(metric: str) -> Claimed:
    return "higher" if metric == "accuracy" else "lower"


def judged(effect: float, margin: float, claimed: Claimed) -> Row:
    low, high = effect - margin, effect + margin
    return {"claimed": claimed, "effect": effect, "low": low, "high": high, "verdict": verdict(low, high, claimed)}


def margins(effects: pd.DataFrame) -> pd.Series:
    return (effects["high"] - effects["low"]) / 2


def over_images_and_seeds(effects: Sequence[np.ndarray], claimed: Claimed) -> Row:
    """From each seed's effect [1 + B]: on the test images, and then on each resample of them."""
    one_metric = np.stack(effects)[:, None]
    found = paired_difference(list(one_metric), list(np.zeros_like(one_metric)))
    return {"seeds": found.seeds} | judged(found.mean.item(), found.margin.item(), claimed)


def over_seeds(effects: Sequence[float], claimed: Claimed) -> Row:
    """For what does not depend on the test images."""
    margin = stats.t.ppf(0.975, len(effects) - 1) * stats.sem(effects) if len(effects) > 1 else np.nan
    return {"seeds": len(effects)} | judged(float(np.mean(effects)), float(margin), claimed)


class Study:
    """The runs under some folders, which were tested on the same images."""

    def __init__(self, folders: Iterable[Path], name_of: Callable[[Arm], str]) -> None:
        (group,) = group_runs(run for folder in folders for run in find_runs(folder))
        self.arms = {name_of(arm): arm for arm in group.arms}
        if len(self.arms) < len(group.arms):
            raise SystemExit(f"these are not the runs of one study: {', '.join(arm.label for arm in group.arms)}")
        self._tests = score_group(group, RESAMPLES)

    def scores(self, name: str, where: Where) -> dict[int, dict[str, np.ndarray]]:
        """By seed and metric, [1 + B]."""
        arm = self.arms[name]
        tests = [scores.get(arm, {}) for test, scores in self._tests.items() if where.includes(test.condition)]
        seeds = [seed for seed in sorted(arm.seeds) if tests and all(seed in each for each in tests)]
        means = {seed: np.mean([each[seed] for each in tests], axis=0) for seed in seeds}
        return {seed: dict(zip(HEADLINE_METRICS, values, strict=True)) for seed, values in means.items()}

    def compare(self, ours: str, theirs: str, where: Where, metric: str) -> Row:
        """The claim that `ours` is the better. The effect is ours minus theirs."""
        first, second = self.scores(ours, where), self.scores(theirs, where)
        if not (gaps := [first[seed][metric] - second[seed][metric] for seed in first if seed in second]):
            raise SystemExit(f"{ours} and {theirs} have no seed in common under: {where.name}")
        found = over_images_and_seeds(gaps, better(metric))
        return {"predictor": ours, "against": theirs, "condition": where.name, "metric": metric} | found

    def claim(
        self, label: int | str, pairs: Iterable[tuple[str, str]], places: list[Where], *metrics: str
    ) -> Iterator[Row]:
        for pair, where, metric in product(pairs, places, metrics):
            yield {"claim": label} | self.compare(*pair, where, metric)

    def levels(self, places: Iterable[Where]) -> Iterator[Row]:
        """Each seed's own figures."""
        for where in places:
            for name in self.arms:
                for seed, scores in self.scores(name, where).items():
                    yield {"predictor": name, "condition": where.name, "seed": seed} | {
                        metric: values[0] for metric, values in scores.items()
                    }

    def fits(self) -> Iterator[Row]:
        """What was chosen on the validation split."""
        for name, arm in self.arms.items():
            for seed, each in sorted(arm.seeds.items()):
                yield {"predictor": name, "seed": seed} | each.info.metadata

    def times(self) -> Iterator[Row]:
        for name, arm in self.arms.items():
            for seed, each in sorted(arm.seeds.items()):
                yield {"predictor": name, "seed": seed, "training_seconds": each.info.training_seconds}


@dataclass(frozen=True)
class Folders:
    runs: Path
    tables: Path
    figures: Path

    @classmethod
    def from_command_line(cls, description: str | None) -> "Folders":
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument("runs", type=Path, nargs="?", default=Path("outputs/claims"), help="the Makefile's OUT")
        parser.add_argument("--tables", type=Path, default=Path("experiments/results"))
        parser.add_argument("--figures", type=Path, default=Path("docs/figures"))
        return cls(**vars(parser.parse_args()))

    def write(self, name: str, rows: Iterable[Row]) -> pd.DataFrame:
        """It also prints what the manual quotes: the means over any seeds, and any effects with their margins."""
        table = pd.DataFrame(rows)
        table.to_csv(self.tables / f"{name}.csv", index=False, float_format="%.4g")
        if "seed" in table:
            keys = [key for key in ("domain", "predictor", "condition", "threshold", "epoch") if key in table]
            means = table.drop(columns="seed").groupby(keys, sort=False).mean(numeric_only=True)
            print(f"{name}, as means over seeds:", means.round(3).to_string(), sep="\n")
        if "effect" in table:
            effects = table.drop(columns=["seeds", "claimed", "low", "high"]).assign(margin=margins(table))
            print(f"{name}:", effects.round(3).to_string(index=False, na_rep=""), sep="\n")
        return table

    def read(self, name: str) -> pd.DataFrame:
        return pd.read_csv(self.tables / f"{name}.csv")

    def draw(self, name: str, figure: Callable[[], Figure]) -> None:
        with figure_style():
            figure().savefig(self.figures / f"{name}.png")
