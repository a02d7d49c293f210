defaults:
  - folder
  - _self_

name: cifar100
