# @package _global_
defaults:
  - vgg16bn_cifar10_swagbm
  - override /model: vgg16
