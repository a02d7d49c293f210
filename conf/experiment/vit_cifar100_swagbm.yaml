# @package _global_
defaults:
  - vit_cifar100_swag
  - override /method: swagbm
