# @package _global_
# The ImageNet study of Pautsch et al., which gives no recipe: each member is the pretrained ViT-B/16 after one more epoch.
defaults:
  - override /data: imagenet
  - override /model: vit
  - override /optimizer: adam
  - override /method: ensemble
  - override /corruption: none
  - override /attack: [pgd, confidence]

trainer:
  max_epochs: 1
data:
  batch_size: 64
optimizer:
  lr: 3.0e-5
method:
  members: 10
  calibrators: []
attack:
  budgets: [1/255, 2/255, 4/255]
  batch_size: 20
