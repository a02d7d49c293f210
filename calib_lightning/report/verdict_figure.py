"""The verdict's one figure: how right and how sure the predictor is, at its best and at its worst."""

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from calib_lightning.report.drawing import font, wrap
from calib_lightning.report.verdict import Verdict

CAPTION = (
    "The accuracy of {} with its 95% interval, and its mean confidence, on the clean images and on the worst of each "
    "kind. It is overconfident where the diamond lies to the right."
)
_ACCURACY, _CONFIDENCE = "#0072B2", "#D55E00"


def verdict_figure(verdict: Verdict) -> Figure:
    spots = [verdict.clean, *sorted(verdict.worst.values(), key=lambda each: -each.accuracy)]
    labels = [f"{wrap(each.name, 24)}\n{each.n:,} images" for each in spots]
    figure = Figure(figsize=(5.2, 0.8 + font(0.22) * sum(label.count("\n") + 1 for label in labels)))
    axes, places = figure.subplots(), range(len(spots))
    axes.hlines(places, [s.accuracy_low for s in spots], [s.accuracy_high for s in spots], _ACCURACY, linewidth=2)
    axes.plot([each.accuracy for each in spots], places, "o", color=_ACCURACY, markersize=6, label="Accuracy")
    hollow = {"color": _CONFIDENCE, "markerfacecolor": "none", "markersize": 7, "markeredgewidth": 1.4}
    axes.plot([each.confidence for each in spots], places, "D", label="Confidence", **hollow)  # type: ignore[arg-type]
    axes.set_yticks(places, labels)
    axes.set_ylim(len(spots) - 0.5, -0.5)
    axes.locator_params(axis="x", nbins=5, steps=[1, 2, 5, 10])
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(True)
    figure.legend(loc="outside upper right", ncols=2)
    return figure
