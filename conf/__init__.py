"""Hydra config groups, installed as `calib_lightning.conf`."""
