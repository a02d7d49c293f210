defaults:
  - folder
  - _self_

name: digits
shift: 2
validation: 0.2
holdout: 0.05
resize: crop
group_column: false
duplicates: keep
