"""The tables and figures of Pautsch et al. 2023, "Optimized Uncertainty Estimation for Vision Transformers"."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from calib_lightning.analysis import Arm, attack_label, budget_label
from calib_lightning.metrics import mean_with_error
from calib_lightning.report import Cell, Styles, grid_table, number_cell
from calib_lightning.report.saliency import saliency_figure
from calib_lightning.report.selective import attach_threshold, selective_figure
from calib_lightning.runs import VALIDATION, Condition
from experiments.paper import published
from experiments.paper.deferral import THRESHOLDS, selective_gain, uncertainty
from experiments.paper.evidence import Effect, NotRun, attacked, clean
from experiments.paper.exhibits import Exhibit, Runs
from experiments.paper.scales import Scale, Setup, Timing
from experiments.paper.timings import read_timings_table

_METHODS = ("binary_evidential", "evidential", "ensemble")


def saliency(setup: Setup, runs: Runs) -> Exhibit:
    """Draw the members' saliency maps, with their mean and standard deviation, clean beside attacked."""
    replicate = runs.of(setup).first_seed("ensemble")
    records = replicate.run.records
    if (arrays := records.saliency(replicate.info)) is None:
        raise NotRun
    return Exhibit(
        figure=partial(saliency_figure, arrays, records.about().classes),
        caption=f"Grad-CAM on the first test images, clean and under PGD at {budget_label(arrays['budget'].item())}. "
        "The paper shows one image, whose mean map is much the same under attack while its deviation grows.",
        notes=setup.note,
    )


def _timed(timing: Timing, runs: Runs) -> pd.DataFrame:
    table = read_timings_table(runs.sweep, timing)
    if table.empty:
        raise NotRun
    return table.sort_values(["device", "members", "workers"])


def throughput(timing: Timing, runs: Runs) -> Exhibit:
    """Draw the parameters processed in a second against the number of devices."""
    table = _timed(timing, runs)

    def draw() -> Figure:
        figure = Figure(figsize=(5.6, 3.4))
        axes = figure.subplots()
        for (device, members), rows in table.groupby(["device", "members"]):
            millions = rows["parameters_per_second"] / 1e6
            axes.plot(rows["workers"], millions, marker="o", label=f"{members} members, {device}")
        axes.set(xlabel="Devices", ylabel="Millions of parameters a second", xticks=table["workers"].unique())
        axes.set_ylim(0, 1.1 * table["parameters_per_second"].max() / 1e6)
        axes.grid(True)
        axes.legend(loc="lower right")
        return figure

    caption = (
        "A network's parameters times the images that went through it, over the whole sweep's time. The paper draws "
        "nodes of Polaris, SambaNova and Cerebras, and we draw the devices of one machine."
    )
    return Exhibit(figure=draw, caption=caption, notes=timing.note)


def ensemble_times(timing: Timing, runs: Runs) -> Exhibit:
    """Tabulate the time to train an ensemble, by its members and the devices."""

    def minutes(seconds: float) -> Cell:
        return Cell("{}:{:02}".format(*divmod(round(seconds), 60)))

    rows: dict[tuple[int, int], dict[str, Cell]] = {}
    for row in _timed(timing, runs).itertuples():
        rows.setdefault((row.members, row.workers), {})[f"Ours, by {row.device}"] = minutes(row.seconds)
    for cell, seconds in published.ENSEMBLE_SECONDS.items():
        rows.setdefault(cell, {})["The paper's, by A100"] = minutes(seconds)
    cells = pd.DataFrame.from_dict(rows, orient="index").sort_index().rename_axis(["Members", "devices"])
    caption = (
        "Ours include start-up, and each member is a job on one device. The paper's nodes have four GPUs. It does not "
        "say how four members use eight."
    )
    return Exhibit(tables=[grid_table(cells, "Minutes to train an ensemble", caption)], notes=timing.note)


def training_costs(setup: Setup, runs: Runs) -> Exhibit:
    """Tabulate each method's training time beside the ensemble's."""
    evidence = runs.of(setup)
    seconds = {
        name: np.mean([replicate.info.training_seconds for replicate in evidence.arm(name).seeds.values()])
        for name in _METHODS
    }
    rows = {
        name: {
            "Seconds": Cell(f"{time:.1f}"),
            "Times as fast as the ensemble": Cell(f"{seconds['ensemble'] / time:.1f}"),
        }
        for name, time in seconds.items()
    }
    cells = pd.DataFrame.from_dict(rows, orient="index").rename_axis("Method")
    caption = "The paper finds evidential learning ten times as fast. The ratio follows the number of members."
    return Exhibit(tables=[grid_table(cells, "Training on one device", caption)], notes=setup.note)


def selective_accuracies(setup: Setup, runs: Runs) -> Exhibit:
    """Draw each method's answers and selective accuracy under PGD, for the first seed."""
    evidence = runs.of(setup)
    condition = min(test.condition for test in evidence.tests(_METHODS, attacked("pgd")))
    columns = {}
    for name in _METHODS:
        replicate = evidence.first_seed(name)
        records = replicate.run.records
        columns[name] = attach_threshold(records, replicate.info, records.load(replicate.info, condition))
    return Exhibit(
        figure=partial(selective_figure, columns, Styles.by_name(_METHODS)),
        caption=f"{attack_label(condition)}, in the first seed. The paper's columns are our rows. Above, each answer's "
        "probability and uncertainty. Below, selective accuracy at each threshold, beside the plain accuracy. The "
        "dotted line is the threshold that is best on clean validation images.",
        notes=f"{setup.note} {evidence.describe(_METHODS, attacked('pgd'))}",
    )


def _deferring(arm: Arm, seeds: Sequence[int], condition: Condition, rule: str, resamples: int) -> list[np.ndarray]:
    """Return each seed's share of deferred answers, and then its gain in accuracy, [2, 1 + B]."""
    results = []
    for replicate in (arm.seeds[seed] for seed in seeds):
        records = replicate.run.records
        record = records.load(replicate.info, condition)
        deferred = uncertainty(record) > THRESHOLDS[rule](records.load(replicate.info, VALIDATION))
        gain = selective_gain(record.correct, deferred, resamples)
        results.append(np.stack([np.full_like(gain, deferred.mean()), gain]))
    return results


def selective_gains(setup: Setup, methods: Sequence[str], printed: dict[str, float], runs: Runs) -> Exhibit:
    """Tabulate what deferring gains under PGD, with each way to choose the threshold."""
    evidence = runs.of(setup)
    rows = {}
    effects = []
    for name in methods:
        arm = evidence.arm(name)
        clean_accuracy = evidence.frame([name], clean)["accuracy"].mean()
        for (test, scores), rule in product(evidence.tests([name], attacked("pgd")).items(), THRESHOLDS):
            result = mean_with_error(_deferring(arm, list(scores[arm]), test.condition, rule, evidence.resamples))
            deferred, gain = result.mean
            accuracy = mean_with_error(list(scores[arm].values())).mean[0]
            row = f"{name} at {budget_label(test.condition.epsilon)}, {rule}"
            effects.append(Effect(row, "selective_accuracy", gain, result.margin[1]))
            shares = {"Clean": clean_accuracy, "Attacked": accuracy, "Deferred": deferred, "Selective": accuracy + gain}
            rows[row] = {title: number_cell(share, percent=True, decimals=3) for title, share in shares.items()}
            rows[row]["Gain"] = Cell(f"{100 * gain:+.1f}", f"[+{printed[name]}]" if name in printed else "")
    cells = pd.DataFrame.from_dict(rows, orient="index").rename_axis("Method, budget and threshold")
    caption = (
        "Selective accuracy counts right answers that are accepted and wrong ones that are deferred. The paper's gain "
        "is in brackets. It gives neither its budget nor how its threshold was chosen, and ours see no test image."
    )
    return Exhibit(
        tables=[grid_table(cells, "Accuracy under PGD, in per cent", caption)],
        notes=f"{setup.note} {evidence.describe(methods, attacked('pgd'))}",
        claim="Under PGD, selective accuracy is above plain accuracy",
        effects=effects,
    )


def exhibits(scale: Scale) -> dict[str, Callable[[Runs], Exhibit]]:
    """Return what makes each of the paper's figures and tables, by its title."""
    return {
        "Figure 1: saliency of the ViTs, clean and attacked": partial(saliency, scale.vit_imagenet),
        "Figure 2: throughput against devices": partial(throughput, scale.timed_imagenet),
        "Figure 3: selective accuracy on MNIST": partial(selective_accuracies, scale.mnist),
        "Table 1: timings of ensembles on MNIST": partial(ensemble_times, scale.timed_mnist),
        "Section 3.1: the cost of evidential learning": partial(training_costs, scale.mnist),
        "Section 3.2a: the gain from deferring on MNIST": partial(
            selective_gains, scale.mnist, _METHODS, published.MNIST_GAIN
        ),
        "Section 3.2b: the gain from deferring on ImageNet": partial(
            selective_gains, scale.vit_imagenet, ["ensemble"], published.IMAGENET_GAIN
        ),
    }
