"""The largest input that is taken. Anything larger is refused before it is read."""

from pathlib import Path

from calib_lightning.base.errors import UserError

CLASSES = 50_000  # Also the columns of a table.
PIXELS = 170_000_000  # In one image.
ASPECT = 100  # An image's long side over its short one.
ROWS = 10_000_000  # Of predictions.
VALUES = 120_000_000  # Rows times columns of predictions. ImageNet's validation set has 50 million.
TEXT_BYTES = 2_000_000_000  # Of a text file or a workbook, once it is unpacked.
SLICES = 200  # Values in one column of slices.
DIRICHLET_CLASSES = 200  # For the Dirichlet calibrator, whose weights are K × K.


def check_table(path: Path, rows: int, values: int) -> None:
    """Refuse a table with too many rows, columns or values."""
    if rows > ROWS or values > VALUES or values > CLASSES * max(rows, 1):
        limits = f"{ROWS:,} rows, {CLASSES:,} columns and {VALUES:,} values"
        raise UserError(f"{path} has at least {rows:,} rows and {values:,} values, and the limits are {limits}")
