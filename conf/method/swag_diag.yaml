defaults:
  - /common/collection@_here_
  - _self_

name: swag_diag
rank: 0
