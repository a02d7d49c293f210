"""A sheet of one test image under each corruption and severity."""

import numpy as np
from matplotlib.figure import Figure

_PER_BLOCK, _CELL_INCHES = 10, 1.1


def example_sheet(clean: np.ndarray | None, corrupted: dict[str, dict[int, np.ndarray]]) -> Figure:
    """A column for each corruption and a row for each severity. Images are uint8 [H, W] or [H, W, 3]."""
    severities = sorted({severity for images in corrupted.values() for severity in images})
    columns = list((({} if clean is None else {"clean": {severities[0]: clean}}) | corrupted).items())
    blocks = [columns[start : start + _PER_BLOCK] for start in range(0, len(columns), _PER_BLOCK)]
    # Placed by hand, as a layout engine takes seconds over a hundred axes. Units are cells.
    margin, block_height = 0.3, len(severities) + 0.4
    width, height = margin + len(blocks[0]), block_height * len(blocks)
    figure = Figure(figsize=(width * _CELL_INCHES, height * _CELL_INCHES))
    figure.set_layout_engine("none")
    axes = figure.add_axes((0, 0, 1, 1))
    for number, block in enumerate(blocks):
        top = number * block_height + 0.4
        for row, severity in enumerate(severities):
            axes.text(margin / 2, top + row + 0.5, f"severity {severity}", rotation=90, ha="center", va="center")
        for column, (name, images) in enumerate(block):
            left = margin + column
            axes.text(left + 0.48, top - 0.05, name.replace("_", "\n"), ha="center", va="bottom")
            for severity, image in images.items():
                y = top + severities.index(severity)
                across, down = 0.96 * np.array(image.shape[1::-1]) / max(image.shape[:2])
                extent = left, left + across, y + down, y
                axes.imshow(image, "gray", vmin=0, vmax=255, extent=extent, interpolation="auto")
    axes.set(xlim=(0, width), ylim=(height, 0))
    axes.set_axis_off()
    return figure
