# @package _global_
defaults:
  - preresnet164_cifar10_sgd
  - override /data: cifar100
