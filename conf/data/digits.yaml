defaults:
  - folder
  - _self_

name: digits
flip: false
shift: 2
validation: 0.2
