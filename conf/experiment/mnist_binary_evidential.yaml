# @package _global_
defaults:
  - mnist_evidential
  - override /method: binary_evidential

method:
  separate: true
  correct_evidence_weight: 0
