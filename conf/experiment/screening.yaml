# @package _global_
# The probe with five folds, for finding a rare class from a few hundred images. Add decision.sensitivity=0.95.
defaults:
  - probe
  - _self_
data:
  folds: 5
optimizer:
  weight_decay: 0.3  # A few hundred images need more than the probe's. Folds that disagree put the cut too low.
