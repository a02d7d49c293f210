# @package _global_
# The recipe of Maddox et al. 2019. docs/swag.md says why the rates are theirs and not the SWAGBM paper's.
defaults:
  - override /data: cifar10
  - override /model: vgg16bn
  - override /method: sgd

trainer:
  max_epochs: 300
data:
  batch_size: 128
  validation: 0.02
  holdout: 0
optimizer:
  lr: 0.05
  weight_decay: 5.0e-4
