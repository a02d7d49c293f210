"""The 19 corruptions of Hendrycks and Dietterich 2019, as batched torch code."""

from calib_lightning.corruptions.apply import corrupt

__all__ = ["corrupt"]
