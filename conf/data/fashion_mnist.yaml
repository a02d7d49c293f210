defaults:
  - folder
  - _self_

name: fashion_mnist
shift: 2
