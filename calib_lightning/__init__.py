"""Measure and fix the calibration of image classifiers."""
