# @package _global_
defaults:
  - vgg16bn_cifar10_sgd
  - override /data: cifar100
