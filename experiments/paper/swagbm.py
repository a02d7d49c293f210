"""The tables and figures of the SWAGBM paper, "Trust Me, I'm Calibrated: Robustifying Deep Networks"."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from calib_lightning.analysis import budget_label, load_reliability
from calib_lightning.corruptions import CORRUPTION_FAMILIES
from calib_lightning.report import Cell, Styles, grid_table, severity_boxes
from calib_lightning.report.boxes import BOXES_CAPTION
from calib_lightning.report.clean import covariance_figure
from calib_lightning.report.reliability import MODIFIED_DIAGRAM_CAPTION, modified_diagram
from calib_lightning.runs import Condition
from experiments.paper import published
from experiments.paper.evidence import NotRun, Where, attacked, clean, corrupted
from experiments.paper.exhibits import Exhibit, Runs, beside_published
from experiments.paper.scales import Scale, Setup

_WITH_SGD = ("sgd", "swag", "swagbm")
_WITH_ADAM = ("adam", "swag", "swagbm")
_WITH_RIVALS = ("sgd", "swa", "swag_diag", "laplace", "swag", "swagbm")


def _common_of(*families: str) -> dict[str, Where]:
    """Return a panel for each of the benchmark's corruptions in these families."""
    return {name: corrupted(name) for family in families for name in CORRUPTION_FAMILIES[family][:-1]}


def _pairs(predictors: Sequence[str]) -> list[tuple[str, str]]:
    """Return the pairs whose first the paper claims to be the better. The baseline is first, and SWAGBM last."""
    return [("swag", predictors[0]), *(("swagbm", other) for other in predictors[:-1])]


def _order_claimed(predictors: Sequence[str]) -> str:
    baseline = "Adam" if predictors[0] == "adam" else "SGD"
    return f"SWAG beats {baseline}, and SWAGBM beats {'both' if len(predictors) == 3 else 'all the others'}"


def reliability(setup: Setup, predictors: Sequence[str], panels: dict[str, Where], runs: Runs) -> Exhibit:
    """Draw the first seed's reliability diagrams, with a panel for each choice of conditions."""
    evidence = runs.of(setup)
    curves = {}
    for title, where in panels.items():
        with suppress(NotRun):
            conditions = [test.condition for test in evidence.tests(predictors, where)]
            replicates = {name: evidence.first_seed(name) for name in predictors}
            curves[title.replace("_", " ")] = {
                name: load_reliability(replicate.run.records, replicate.info, conditions, equal_mass=True)
                for name, replicate in replicates.items()
            }

    place = next(iter(curves)) if len(curves) == 1 else "over all panels"

    def shown(condition: Condition) -> bool:
        return any(where(condition) for where in panels.values())

    return Exhibit(
        figure=partial(modified_diagram, curves, Styles.by_name(predictors), columns=4),
        caption=f"{MODIFIED_DIAGRAM_CAPTION} The curves are the first seed's, with any severities pooled.",
        notes=f"{setup.note} {evidence.describe(predictors, shown)}",
        claim=f"In calibration, {_order_claimed(predictors)}",
        effects=list(evidence.effects(_pairs(predictors), place, shown, "ece")),
    )


def boxes(setups: Sequence[Setup], predictors: Sequence[str], metrics: Sequence[str], runs: Runs) -> Exhibit:
    """Draw box plots by severity, with a row for each metric of each setup."""
    frames = [runs.of(setup).frame(predictors, lambda test: test.attack == "none") for setup in setups]
    corruptions = frames[0].query("severity > 0")["shift"].nunique()
    effects = []
    for setup in setups:
        effects += runs.of(setup).effects(_pairs(predictors), f"corrupted {setup.data}", corrupted(), *metrics)

    def draw() -> Figure:
        if len(frames) == 1:
            return severity_boxes(frames[0], Styles.by_name(predictors), metrics)
        (metric,) = metrics
        titles = [f"{metric.upper()} on {name}" for name in ("CIFAR-10", "CIFAR-100")]
        renamed = [frame.rename(columns={metric: title}) for frame, title in zip(frames, titles, strict=True)]
        return severity_boxes(pd.concat(renamed), Styles.by_name(predictors), titles)

    notes = (f"{setup.note} {runs.of(setup).describe(predictors, corrupted())}" for setup in setups)
    laplace = " Laplace covers the last layer." if "laplace" in predictors else ""
    return Exhibit(
        figure=draw,
        caption=f"{BOXES_CAPTION.format(corruptions)} The paper has 16, and does not name them.{laplace}",
        notes=" ".join(notes),
        claim=f"Under corruption, {_order_claimed(predictors)}",
        effects=effects,
    )


def covariances(setup: Setup, runs: Runs) -> Exhibit:
    """Draw the first seed's covariance of the classifier layer, and tabulate the size of its entries."""
    matrices = runs.of(setup).first_seed("swagbm").run.records.read("covariance")
    rows = {}
    for parameter, by_posterior in matrices.items():
        for name, entries in by_posterior.items():
            matrix = np.array(entries)
            off_diagonal = matrix[~np.eye(len(matrix), dtype=bool)]
            rows[parameter, name] = {
                "Mean variance": Cell(f"{matrix.diagonal().mean():.2e}"),
                "Root mean square covariance": Cell(f"{np.sqrt(np.mean(off_diagonal**2)):.2e}"),
            }
    cells = pd.DataFrame.from_dict(rows, orient="index").rename_axis(["Parameter", "posterior"])
    caption = "The paper finds both smaller for SWAGBM. These are the first seed's, and have no interval."
    return Exhibit(
        tables=[grid_table(cells, "The size of the entries", caption)],
        figure=partial(covariance_figure, matrices, {name: name for name in ("swag", "swagbm")}),
        caption="Each posterior's covariance on the classifier layer, at scale 1.",
        notes=setup.note,
    )


def by_corruption(
    setup: Setup, predictors: Sequence[str], printed: published.PrintedTable, doubt: str, runs: Runs
) -> Exhibit:
    """Tabulate accuracy and NLL under each of the corruptions that the paper's table has."""
    evidence = runs.of(setup)
    ((clean_test, clean_scores),) = evidence.tests(predictors, clean).items()
    ours = {"clean": clean_scores}
    for name in printed:
        with suppress(NotRun):
            ours[name] = evidence.scores(predictors, corrupted(name))
    caption = f"The paper names no severity, and ours are means over severities. {doubt}"
    metrics = ("accuracy", "nll")
    return Exhibit(
        tables=[beside_published("Accuracy and NLL", caption, "Noise type", ours, printed, metrics)],
        notes=f"{setup.note} {evidence.describe(predictors, corrupted(*printed))} The clean row has {clean_test.n:,}.",
        claim=_order_claimed(predictors),
        effects=[
            *evidence.effects(_pairs(predictors), "clean", clean, *metrics),
            *evidence.effects(_pairs(predictors), "corrupted", corrupted(*printed), *metrics),
        ],
    )


def by_budget(setup: Setup, attack: str, printed: published.PrintedTable, doubt: str, runs: Runs) -> Exhibit:
    """Tabulate accuracy and NLL under a white-box attack, at each of its budgets."""
    evidence = runs.of(setup)
    tests = evidence.tests(_WITH_SGD, attacked(attack))
    budgets = sorted({test.condition.epsilon for test in tests})
    norm = "l2" if attack == "cw" else "linf"
    ours = {budget_label(budget, norm): evidence.scores(_WITH_SGD, attacked(attack, budget)) for budget in budgets}
    metrics = ("accuracy",) if attack == "cw" else ("accuracy", "nll")
    corner = "L2 distance" if attack == "cw" else "Budget"
    return Exhibit(
        tables=[beside_published("Under white-box attack", doubt, corner, ours, printed, metrics)],
        notes=f"{setup.note} {evidence.describe(_WITH_SGD, attacked(attack))}",
        claim=f"Under attack, {_order_claimed(_WITH_SGD)}",
        effects=list(evidence.effects(_pairs(_WITH_SGD), "over all budgets", attacked(attack), *metrics)),
    )


def clean_accuracies(setups: dict[str, Setup], runs: Runs) -> Exhibit:
    """Tabulate the clean accuracies that the paper's text gives for PreResNet-164."""
    ours = {name: runs.of(setup).scores(_WITH_SGD, clean) for name, setup in setups.items()}
    effects = []
    for name, setup in setups.items():
        effects += runs.of(setup).effects(_pairs(_WITH_SGD), name, clean, "accuracy")
    caption = "The paper gives these in its text, which refers to a table that it does not have."
    return Exhibit(
        tables=[beside_published("On clean images", caption, "Data", ours, published.PRERESNET, ["accuracy"])],
        notes=" ".join(f"{setup.note} {runs.of(setup).describe(_WITH_SGD, clean)}" for setup in setups.values()),
        claim=f"In accuracy, {_order_claimed(_WITH_SGD)}",
        effects=effects,
    )


def exhibits(scale: Scale) -> dict[str, Callable[[Runs], Exhibit]]:
    """Return what makes each of the paper's figures and tables, by its title."""
    vgg = scale.vgg_cifar10
    preresnet = scale.preresnet_cifar100
    imagenet = scale.preresnet_imagenet
    vit = scale.vit_cifar100
    weather_and_blur = _common_of("weather", "blur")
    digital_and_noise = _common_of("digital", "noise")
    of_table_1 = {name: corrupted(name) for name in published.IMAGENET if name != "clean"}
    return {
        "Figure 1: reliability of VGG16 on CIFAR-10 under brightness": partial(
            reliability, vgg, _WITH_SGD, {"brightness": corrupted("brightness")}
        ),
        "Figure 2: reliability of the ViT on CIFAR-100": partial(reliability, vit, _WITH_ADAM, {"clean": clean}),
        "Figure 3: VGG16 on CIFAR-10 under weather and blur": partial(reliability, vgg, _WITH_SGD, weather_and_blur),
        "Figure 4: PreResNet on CIFAR-100 under weather and blur": partial(
            reliability, preresnet, _WITH_SGD, weather_and_blur
        ),
        "Figure 5: VGG16 on CIFAR-10 under digital faults and noise": partial(
            reliability, vgg, _WITH_SGD, digital_and_noise
        ),
        "Figure 6: PreResNet on CIFAR-100 under digital faults and noise": partial(
            reliability, preresnet, _WITH_SGD, digital_and_noise
        ),
        "Figure 7: the covariances of SWAG and SWAGBM": partial(covariances, vgg),
        "Figure 8: PreResNet on ImageNet under corruption": partial(reliability, imagenet, _WITH_SGD, of_table_1),
        "Figure 9: VGG16 on CIFAR-10 by severity": partial(boxes, [vgg], _WITH_RIVALS, ["accuracy", "ece"]),
        "Figure 10: VGG16 on CIFAR-100 by severity": partial(
            boxes, [scale.vgg_cifar100], _WITH_RIVALS, ["accuracy", "ece"]
        ),
        "Figure 11: the NLL of VGG16 by severity": partial(boxes, [vgg, scale.vgg_cifar100], _WITH_RIVALS, ["nll"]),
        "Figure 12: the ViT by severity, as its text says (its caption repeats Figure 9's)": partial(
            boxes, [vit], _WITH_ADAM, ["accuracy", "ece"]
        ),
        "Table 1: PreResNet on ImageNet": partial(
            by_corruption, imagenet, _WITH_SGD, published.IMAGENET, published.IMAGENET_DOUBT
        ),
        "Table 2: the ViT on CIFAR-100": partial(by_corruption, vit, _WITH_ADAM, published.VIT, published.VIT_DOUBT),
        "Table 3: VGG16 on CIFAR-10 under PGD": partial(by_budget, vgg, "pgd", published.PGD, published.PGD_DOUBT),
        "Table 4: VGG16 on CIFAR-10 under FGSM": partial(by_budget, vgg, "fgsm", published.FGSM, published.FGSM_DOUBT),
        "Section 4.2: PreResNet on CIFAR": partial(
            clean_accuracies, {"CIFAR-10": scale.preresnet_cifar10, "CIFAR-100": preresnet}
        ),
        "Section 4.6: VGG16 on CIFAR-10 under C&W": partial(by_budget, vgg, "cw", {}, published.CW_DOUBT),
    }
