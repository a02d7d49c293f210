defaults:
  - /common/method@_here_
  - _self_

name: sgd
