# @package _global_
defaults:
  - fast_cnn_cifar10_sgd
  - override /method: swagbm

method:
  start: 0.625
  collection_lr: 0.02
  members: 10
