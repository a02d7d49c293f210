# @package _global_
# The paper gives no recipe. This network does not shrink its input at the start, so the images are 64 pixels a side.
defaults:
  - override /data: imagenet
  - override /model: preresnet164
  - override /method: sgd

trainer:
  max_epochs: 90
data:
  image_size: 64
optimizer:
  lr: 0.1
  weight_decay: 1.0e-4
