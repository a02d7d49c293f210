"""Lightning callbacks that collect a SWAG posterior, in any Trainer and on any LightningModule."""

from calib_lightning.callbacks.swag import SWAG, SWAGBM

__all__ = ["SWAG", "SWAGBM"]
