# @package _global_
# All of CIFAR-10 on a network that a CPU trains in minutes.
defaults:
  - override /data: cifar10
  - override /model: cnn
  - override /method: sgd

model:
  widths: [16, 32, 64]
trainer:
  max_epochs: 12
data:
  batch_size: 128
  validation: 0.05
  holdout: 0
optimizer:
  lr: 0.1
