defaults:
  - /common/method@_here_
  - _self_
  - override /optimizer@_global_.optimizer: adam

name: adam
