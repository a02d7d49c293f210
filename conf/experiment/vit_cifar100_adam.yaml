# @package _global_
# The pretrained ViT-B/16 on CIFAR-100. docs/swag.md says why the rates are not the paper's.
defaults:
  - override /data: cifar100
  - override /model: vit
  - override /method: adam
  - override /optimizer: adam

trainer:
  max_epochs: 100
data:
  batch_size: 32
optimizer:
  lr: 1.0e-4
  head_lr_factor: 10
  weight_decay: 0.002
