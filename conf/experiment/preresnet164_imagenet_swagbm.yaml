# @package _global_
defaults:
  - preresnet164_imagenet_swag
  - override /method: swagbm
