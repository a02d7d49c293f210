"""The saliency figure: members' maps, their mean and their standard deviation, clean beside attacked."""

import textwrap
from functools import partial

import numpy as np
from matplotlib.figure import Figure

from calib_lightning.analysis import budget_label, in_order
from calib_lightning.report.figures import Gallery, font
from calib_lightning.report.page import Section
from calib_lightning.runs import RunFolder

_CAPTION = (
    "{name}: Grad-CAM for the class that the whole predictor chooses, on clean images and under PGD at {budget}. Each "
    "member's map is scaled to a peak of 1. The mean and the standard deviation are over all members."
)


def saliency_figure(arrays: dict[str, np.ndarray], classes: list[str]) -> Figure:
    """A row for each image. With one member there is only its map to show."""
    several = arrays["members"].shape[2] > 1
    maps = {f"Member {index + 1}": arrays["members"][:, :, index] for index in range(arrays["members"].shape[2])}
    maps = maps | {"Mean": arrays["mean"], "Deviation": arrays["std"]} if several else {"Map": arrays["mean"]}
    count, columns = len(arrays["labels"]), 1 + len(maps)
    inches = 1.15 if several else 2
    figure = Figure(figsize=(0.5 + 2 * inches * columns, 0.9 + (inches + 0.4) * count))
    for side, (half, title) in enumerate(
        zip(figure.subfigures(1, 2, squeeze=False)[0], ("Clean", "Attacked"), strict=True)
    ):
        half.suptitle(title, fontweight="bold")
        grid = half.subplots(count, columns, squeeze=False, subplot_kw={"xticks": [], "yticks": [], "frame_on": False})
        for row, axes in enumerate(grid):
            image = arrays["pixels"][side, row].transpose(1, 2, 0)
            axes[0].imshow(image, "gray", vmin=0, vmax=1)
            said, truth = arrays["predicted"][side, row], arrays["labels"][row]
            answer = f"{_short(classes[said])}: {'right' if said == truth else 'wrong'}"
            numbers = f"p {arrays['confidence'][side, row]:.2f}, entropy {arrays['entropy'][side, row]:.2f}"
            axes[0].set_xlabel(f"{answer}\n{numbers}", fontsize=font(7))
            for panel, (name, heat) in zip(axes[1:], maps.items(), strict=True):
                panel.imshow(image.mean(2), "gray", vmin=0, vmax=1)
                style = (
                    {"cmap": "viridis", "vmax": heat.max()} if name == "Deviation" else {"cmap": "inferno", "vmax": 1}
                )
                shown = panel.imshow(heat[side, row], vmin=0, alpha=0.75, **style)  # type: ignore[arg-type]
                if row == 0:
                    panel.set_title(name, fontsize=font(8))
                if row == count - 1 and not name.startswith("Member"):
                    half.colorbar(
                        shown, panel.inset_axes((0.05, -0.12, 0.9, 0.06)), orientation="horizontal"
                    ).ax.tick_params(labelsize=font(7))
    return figure


def _short(name: str) -> str:
    return textwrap.fill(name.partition(",")[0], 18, max_lines=1, placeholder="…")


def saliency_section(run: RunFolder, gallery: Gallery) -> Section:
    section = Section("Saliency")
    for predictor in in_order(run.records.predictors()):
        if (arrays := run.records.saliency(predictor)) is not None:
            figure = partial(saliency_figure, arrays, run.records.about().classes)
            caption = _CAPTION.format(name=predictor.name, budget=budget_label(arrays["budget"].item()))
            section.pictures += gallery.draw(f"saliency_{predictor.file_name}", figure, caption)
    return section
