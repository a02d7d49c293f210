"""Accuracy and calibration metrics with bootstrap intervals, in float64.

Each metric is a function of `counts` [B, N], which says how often each of N rows occurs in each of B resamples. The
estimate itself is the case of a single row of ones, so an interval and its estimate come from the same code.
"""
