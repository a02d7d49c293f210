# @package _global_
# AugMix and PRIME, then mirrored images and a temperature from corrupted validation images, or adaptation.
# Add your data=, model= and trainer.max_epochs=. docs/results.md has the search that chose it.
defaults:
  - override /method: sgd

training:
  augmix: true
  augmix_consistency: 0
  prime: 0.25
method:
  tune_on: corrupted
tta: flip
adapt: true
