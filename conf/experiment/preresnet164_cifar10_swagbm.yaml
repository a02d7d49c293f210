# @package _global_
defaults:
  - preresnet164_cifar10_swag
  - override /method: swagbm
