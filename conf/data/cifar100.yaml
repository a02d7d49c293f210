defaults:
  - /common/data@_here_
  - _self_

name: cifar100
