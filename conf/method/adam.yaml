# @package _global_
defaults:
  - /method/sgd@method
  - _self_
  - override /optimizer: adam

method:
  name: adam
