defaults:
  - sgd
  - _self_

name: pretrained
