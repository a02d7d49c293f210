# @package _global_
# AugMix, then vector scaling on corrupted validation images. Add your data=, model= and trainer.max_epochs=.
# corruption_robust does better in the search of docs/results.md.
defaults:
  - override /method: sgd

training:
  augmix: true
  augmix_consistency: 0  # One view of each image takes a third of the passes.
method:
  calibrators: [vector]
  tune_on: corrupted
