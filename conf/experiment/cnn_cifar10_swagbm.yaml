# @package _global_
defaults:
  - cnn_cifar10_sgd
  - override /method: swagbm

method:
  members: 10
