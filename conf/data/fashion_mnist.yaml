defaults:
  - /common/data@_here_
  - _self_

name: fashion_mnist
shift: 2
