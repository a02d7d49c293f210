# @package _global_
# All of CIFAR-10 on a network that reaches 90% on a CPU.
defaults:
  - override /data: cifar10
  - override /model: fast_cnn
  - override /scheduler: cosine
  - override /method: sgd

trainer:
  max_epochs: 16
data:
  batch_size: 128
  shift: 2
  validation: 0.05
  holdout: 0
optimizer:
  lr: 0.1
  nesterov: true
scheduler:
  warmup: 0.5
