defaults:
  - /common/collection@_here_
  - _self_

name: swa
rank: 0
