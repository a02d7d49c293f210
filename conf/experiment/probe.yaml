# @package _global_
defaults:
  - override /data: folder
  - override /model: transformers
  - override /optimizer: adam

model:
  name: facebook/dinov2-small
  finetune: head
