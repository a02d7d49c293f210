defaults:
  - folder
  - _self_

name: mnist
flip: false
shift: 2
