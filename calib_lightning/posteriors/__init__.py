"""Distributions over a network's weights, in plain torch."""

from calib_lightning.posteriors.moments import SwagMoments

__all__ = ["SwagMoments"]
