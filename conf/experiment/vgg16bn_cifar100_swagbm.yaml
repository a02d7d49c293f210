# @package _global_
defaults:
  - vgg16bn_cifar100_swag
  - override /method: swagbm
