# @package _global_
# The SWAGBM paper's attacks. It shares its run folder, and so its training, with vgg16bn_cifar10_swagbm.
defaults:
  - vgg16bn_cifar10_swagbm
  - override /attack: [fgsm, pgd, cw]

method:
  predictors: [sgd, swag, swagbm]
  calibrators: []
attack:
  threats: [white_box, one_member, transfer]
  batch_size: 500
