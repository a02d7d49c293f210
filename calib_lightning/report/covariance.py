"""SWAG's and SWAGBM's covariance on the classifier layer, side by side."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from calib_lightning.report.drawing import wrap


def covariance_figure(matrices: dict[str, dict[str, list[list[float]]]], names: dict[str, str]) -> Figure:
    """A row for each parameter, on one colour scale, and a column for each posterior. `names` renames some."""
    columns = len(next(iter(matrices.values())))
    figure = Figure(figsize=(1.3 + 3 * columns, 3.2 * len(matrices)))
    grid = figure.subplots(len(matrices), columns, squeeze=False)
    for row, (parameter, by_name) in zip(grid, matrices.items(), strict=True):
        arrays = {name: np.array(matrix) for name, matrix in by_name.items()}
        # Not the maximum: one large variance would wash out all else.
        limit = max(np.quantile(array.diagonal(), 0.9) for array in arrays.values()) or 1
        for axes, (name, array) in zip(row, arrays.items(), strict=True):
            image = axes.imshow(array, cmap="PuOr_r", vmin=-limit, vmax=limit, interpolation="nearest")
            axes.set_title(f"{wrap(names.get(name, name), 30)}\nmean variance {array.diagonal().mean():.2e}")
            axes.spines[:].set_visible(True)
            for axis in (axes.xaxis, axes.yaxis):
                axis.set_major_locator(MaxNLocator(5, integer=True))
        row[0].set_ylabel(f"{parameter}, entries 0 to {len(array) - 1}")
        figure.colorbar(image, ax=row, label="Covariance", format="%.1e", shrink=0.9, extend="both")
    return figure
