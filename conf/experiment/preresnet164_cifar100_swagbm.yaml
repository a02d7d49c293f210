# @package _global_
defaults:
  - preresnet164_cifar100_swag
  - override /method: swagbm
