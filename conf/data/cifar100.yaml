defaults:
  - cifar10
  - _self_

name: cifar100
