defaults:
  - folder
  - _self_

name: imagenet
validation: 0.01
holdout: 0.01
shift: 0
min_crop_area: 0.08
batch_size: 256
flip: true
resize: crop
reduce_jpeg: false
group_column: false
duplicates: keep
