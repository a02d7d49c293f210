defaults:
  - folder
  - _self_

name: cifar10
flip: true
holdout: 0.05
resize: crop
group_column: false
duplicates: keep
