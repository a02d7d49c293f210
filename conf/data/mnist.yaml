defaults:
  - /common/data@_here_
  - _self_

name: mnist
flip: false
shift: 2
