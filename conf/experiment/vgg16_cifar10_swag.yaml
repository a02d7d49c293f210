# @package _global_
defaults:
  - vgg16bn_cifar10_swag
  - override /model: vgg16
