defaults:
  - swag
  - _self_

name: swa
rank: 0
