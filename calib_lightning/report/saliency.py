"""The report's section on saliency: members' maps, their mean and their standard deviation, clean beside attacked."""

import textwrap
from functools import partial

import numpy as np
from matplotlib.figure import Figure

from calib_lightning.analysis import budget_label, sort_predictors
from calib_lightning.report.figures import Gallery, scale_to_font
from calib_lightning.report.page import Section
from calib_lightning.runs import RunFolder

_SALIENCY_CAPTION = (
    "{name}: Grad-CAM for the class that the whole predictor chooses, on clean images and under PGD at {budget}. Each "
    "member's map is scaled to a peak of 1. The mean and the standard deviation are over all members."
)


def saliency_section(run: RunFolder, gallery: Gallery) -> Section:
    """Return the section with a figure for each predictor that has stored saliency maps."""
    section = Section("Saliency")
    for predictor in sort_predictors(run.records.predictors()):
        if (arrays := run.records.saliency(predictor)) is not None:
            figure = partial(saliency_figure, arrays, run.records.about().classes)
            caption = _SALIENCY_CAPTION.format(name=predictor.name, budget=budget_label(arrays["budget"].item()))
            section.pictures += gallery.draw(f"saliency_{predictor.file_name}", figure, caption)
    return section


def saliency_figure(arrays: dict[str, np.ndarray], classes: list[str]) -> Figure:
    """Draw a row of maps for each image, clean on the left and attacked on the right. One member has just one map.

    `arrays` has `labels` [N], `pixels` [2, N, C, H, W], the maps `members` [2, N, M, H, W], `mean` and `std`
    [2, N, H, W], and `predicted`, `confidence` and `entropy` [2, N]. The axis of two is clean, then attacked.
    It may have `names` [N, bytes], in UTF-8 and padded with zeros.
    """
    members = arrays["members"].shape[2]
    if members > 1:
        maps = {f"Member {index + 1}": arrays["members"][:, :, index] for index in range(members)}
        maps |= {"Mean": arrays["mean"], "Deviation": arrays["std"]}
    else:
        maps = {"Map": arrays["mean"]}
    rows = len(arrays["labels"])
    columns = 1 + len(maps)
    inches = 1.15 if members > 1 else 2
    figure = Figure(figsize=(0.5 + 2 * inches * columns, 0.9 + (inches + 0.55) * rows))
    halves = figure.subfigures(1, 2, squeeze=False)[0]
    for side, (half, title) in enumerate(zip(halves, ("Clean", "Attacked"), strict=True)):
        half.suptitle(title, fontweight="bold")
        grid = half.subplots(rows, columns, squeeze=False, subplot_kw={"xticks": [], "yticks": [], "frame_on": False})
        for row, axes in enumerate(grid):
            image = arrays["pixels"][side, row].transpose(1, 2, 0)
            axes[0].imshow(image, "gray", vmin=0, vmax=1)
            axes[0].set_xlabel(_describe_answer(arrays, side, row, classes), fontsize=scale_to_font(7))
            if "names" in arrays:
                name = textwrap.fill(
                    arrays["names"][row].tobytes().rstrip(b"\0").decode(), 18, max_lines=2, placeholder="…"
                )
                axes[0].set_ylabel(name, fontsize=scale_to_font(7))
            for panel, (name, heat) in zip(axes[1:], maps.items(), strict=True):
                panel.imshow(image.mean(2), "gray", vmin=0, vmax=1)
                colours, peak = ("viridis", heat.max()) if name == "Deviation" else ("inferno", 1)
                overlay = panel.imshow(heat[side, row], cmap=colours, vmin=0, vmax=peak, alpha=0.75)
                if row == 0:
                    panel.set_title(name, fontsize=scale_to_font(8))
                if row == rows - 1 and not name.startswith("Member"):
                    below = panel.inset_axes((0.05, -0.12, 0.9, 0.06))
                    colour_bar = half.colorbar(overlay, below, orientation="horizontal")
                    colour_bar.ax.tick_params(labelsize=scale_to_font(7))
    return figure


def _describe_answer(arrays: dict[str, np.ndarray], side: int, row: int, classes: list[str]) -> str:
    """Return the lines under an image: its label, the answer, and how sure that is."""
    label = arrays["labels"][row]
    predicted = arrays["predicted"][side, row]
    answer = _shorten_class_name(classes[predicted])
    numbers = f"p {arrays['confidence'][side, row]:.2f}, entropy {arrays['entropy'][side, row]:.2f}"
    if label < 0:
        return f"No label\nAnswer: {answer}\n{numbers}"
    judgement = "Right" if predicted == label else "Wrong"
    return f"Label: {_shorten_class_name(classes[label])}\n{judgement} answer: {answer}\n{numbers}"


def _shorten_class_name(name: str) -> str:
    """Return the name up to its first comma, in at most 18 letters."""
    return textwrap.fill(name.partition(",")[0], 18, max_lines=1, placeholder="…")
