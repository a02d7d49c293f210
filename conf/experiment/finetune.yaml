# @package _global_
# A few gentle epochs from pretrained weights, on your own photographs.
defaults:
  - override /data: folder
  - override /model: timm
  - override /optimizer: adam

trainer:
  max_epochs: 10
data:
  batch_size: 16
  shift: 0
  min_crop_area: 0.5
optimizer:
  lr: 3.0e-4  # For a ResNet. A ViT wants about a third of it.
  head_lr_factor: 10
