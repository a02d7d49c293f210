# @package _global_
defaults:
  - vgg16bn_cifar10_sgd
  - override /model: preresnet164

optimizer:
  lr: 0.1
  weight_decay: 3.0e-4
