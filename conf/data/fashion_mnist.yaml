defaults:
  - mnist
  - _self_

name: fashion_mnist
flip: true
