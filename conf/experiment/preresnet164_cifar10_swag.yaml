# @package _global_
defaults:
  - preresnet164_cifar10_sgd
  - override /method: swag

method:
  start: 0.535  # After 160 of 300 epochs.
  collection_lr: 0.01
