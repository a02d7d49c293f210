# @package _global_
# The probe with five folds, for finding a rare class from a few hundred images. Add decision.sensitivity=0.95.
defaults:
  - probe
  - _self_
data:
  folds: 5
