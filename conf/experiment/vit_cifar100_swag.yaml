# @package _global_
defaults:
  - vit_cifar100_adam
  - override /method: swag

method:
  start: 0.6  # After 60 of 100 epochs.
