# @package _global_
# The network behind the VGG16 figures of Maddox et al. 2019, which has no BatchNorm.
defaults:
  - vgg16bn_cifar10_sgd
  - override /model: vgg16
