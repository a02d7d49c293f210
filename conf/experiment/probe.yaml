# @package _global_
# A linear head on a frozen DINOv2-S. Each image goes through the backbone once, and nothing needs tuning.
defaults:
  - override /data: folder
  - override /model: transformers
  - override /method: sgd
  - override /attack: fgsm

model:
  name: facebook/dinov2-small
  finetune: head
data:
  batch_size: 32
  holdout: auto
optimizer:  # On standardised features, these leave the head close to calibrated for any number of images.
  lr: 0.005
  weight_decay: 0.005
corruption:
  severities: [3]
  limit: auto
attack:
  budgets: [2/255]
  limit: auto
