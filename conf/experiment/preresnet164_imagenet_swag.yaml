# @package _global_
defaults:
  - preresnet164_imagenet_sgd
  - override /method: swag

method:
  start: 0.75  # After 67 of 90 epochs.
  collection_lr: 0.01
