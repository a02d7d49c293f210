defaults:
  - swag
  - _self_

name: swag_diag
rank: 0
