defaults:
  - folder
  - _self_

name: mnist
shift: 2
holdout: 0.05
resize: crop
group_column: false
duplicates: keep
